import base64
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from crispseg.errors import CrispsegError
from crispseg.evaluation import Predictions, compare, evaluate, score, write_report
from crispseg.media import read_image
from tests.evaluation.scenes import WhiteFinder, coco, generated, photo_set, square, write


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.source = [], [], path.read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    def after(self, text):
        return self.texts[self.texts.index(text) + 1 :]

    def tinted(self):
        """For each picture, whether something is drawn on its left and on its right square."""
        pictures = (read_image(base64.b64decode(i["src"].split(",")[1])) for i in self.all("img"))
        return [[bool(np.ptp(picture[160, x]) > 30) for x in (85, 295)] for picture in pictures]


@pytest.fixture
def scored(tmp_path):
    data = photo_set(tmp_path / "data")
    return lambda found, **options: evaluate(write(tmp_path / "found.json", found), data, **options)


def test_the_worst_image_is_shown_with_ground_truth_beside_predictions(scored, tmp_path):
    scores = scored(
        [square(2, x=10, score=0.9), square(1, score=0.8), square(2, x=40, score=0.1)], conf=0.5
    )
    page = Page(write_report(scores, tmp_path / "out"))
    assert page.after("Worst images")[1:3] == [
        "b.png",
        "true positives: 0, false negatives: 1, false positives: 1",
    ]
    assert page.tinted() == [[False, True], [True, False]]
    assert not re.search(r"https?:|href|url\(|@import|<script|<link", page.source)


def test_a_comparison_draws_each_sides_own_predictions_in_any_order(scored, tmp_path):
    first = scored([square(score=0.9), square(2, x=40, score=0.9)])
    second = scored([square(score=0.9)]).record
    made = Predictions(second.classes, list(second.predicted)[::-1])
    result = compare(first, score(made, second.classes, second.samples[::-1], "val"))
    page = Page(write_report(result, tmp_path / "out"))
    assert page.after("Images that gained most")[1:3] == ["b.png", "F1 100.0 against 0.0"]
    assert page.tinted() == [[False, True], [False, True], [False, False]]


def test_names_stay_text_and_missing_images_are_only_named(tmp_path):
    name = '"><u onclick="x">&amp; 猫'
    labels = coco([square()], {1: f"{name}.png"}, {1: name})
    scores = evaluate(write(tmp_path / "found.json", []), write(tmp_path / "d/l.json", labels))
    options = {"title": name, "curves": {name: {name: [(0, 1)]}}, "x_label": name}
    page = Page(write_report(compare(scores, scores), tmp_path, names=(name, name), **options))
    assert not page.all("u") + page.all("img")
    assert not [tag for tag, attributes in page.tags if "onclick" in attributes]
    assert name in page.after("AP by class")
    assert f"{name}.png" in page.texts


def test_control_characters_and_template_syntax_stay_text(scored, tmp_path):
    page = Page(write_report(scored([]), tmp_path, title="{{ 1 + 1 }}\x1b\udcff"))
    assert "{{ 1 + 1 }}\\x1b\\udcff" in page.texts


def test_the_matrix_stays_small_with_1200_classes(tmp_path):
    classes, images = {n: f"class {n}" for n in range(1200)}, {n: f"{n}.png" for n in range(1200)}
    labels = write(tmp_path / "d/l.json", coco([square(n, n) for n in classes], images, classes))
    found = write(tmp_path / "found.json", [square(n, n ^ 1, score=0.9) for n in classes])
    page = Page(write_report(evaluate(found, labels, kinds=["box"]), tmp_path))
    cells = [cell.get("class") for cell in page.all("td")]
    assert (cells.count("error"), cells.count("correct")) == (16, 0)
    assert "class 1199" in page.after("AP by class")


def test_the_precision_curves_enclose_the_ap(tmp_path):
    scores = evaluate(*generated(tmp_path, 3), kinds=["mask"])
    areas = [100 * scores.record.outcomes["mask"].precision_curve(n).mean() for n in (0, 5)]
    assert areas == pytest.approx([scores.mask.ap50, scores.mask.ap75])


def test_awkward_training_curves_are_drawn(tmp_path):
    curves = {
        "Long": {"loss": [(n, 1 / n) for n in range(1, 20_000)]},
        "Diverged": {"loss": [(0, 1), (1, np.nan), (2, np.inf)], "none": []},
        "Flat": {"rate": np.array([(0, 0), (5, 0)])},
        "Empty": {},
    }
    scores = evaluate(WhiteFinder(), photo_set(tmp_path / "data"))
    page = Page(write_report(scores, tmp_path, curves=curves))
    lines = [line["points"].split() for line in page.all("polyline")]
    assert [len(line) for line in lines[:3]] == [400, 1, 2]
    assert "Empty" not in page.texts
    assert not re.search("nan|inf", str(lines))
    with pytest.raises(CrispsegError, match="curves must"):
        write_report(scores, tmp_path, curves={"Loss": {"mask": [1, 2]}})


@pytest.mark.parametrize("kinds", [["box", "mask"], ["mask"]])
def test_predictions_without_masks_get_a_report(scored, tmp_path, kinds):
    scores = scored([square(score=7, segmentation=None, bbox=[10, 10, 20, 20])], kinds=kinds)
    assert "The predictions have no masks." in Page(write_report(scores, tmp_path)).texts


def test_only_our_own_report_is_replaced(scored, tmp_path):
    write_report(scored([]), tmp_path)
    path = write_report(scored([]), tmp_path, title="Again")
    assert "Again" in Page(path).texts
    path.write_text("mine")
    with pytest.raises(CrispsegError, match="was kept"):
        write_report(scored([]), tmp_path)
    assert path.read_text() == "mine"
