from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from crispseg.errors import CrispsegError
from crispseg.evaluation import compare, evaluate_blur, write_report
from crispseg.evaluation.robustness import Blurring
from crispseg.media.corruptions import BLURS, corrupt
from tests.evaluation.scenes import WhiteFinder, photo_set


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return photo_set(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def result(photos):
    return evaluate_blur(WhiteFinder(), photos)


def test_stronger_blur_costs_more(result):
    assert result.clean.mask.ap == 100
    assert all(aps["mask"][0] > aps["mask"][-1] for aps in result.blurred.values())
    assert result.to_dict()["blur"]["mask"]["motion"] == result.blurred["motion"]["mask"]


def test_the_mean_and_the_share_kept(result):
    clean = replace(result.clean, mask=replace(result.clean.mask, ap=40))
    aps = {blur: {"mask": [30, 25, 20, 15, 10]} for blur in BLURS}
    known = replace(result, clean=clean, blurred=aps)
    assert (known.mean(), known.kept()) == (20, 50)
    assert " ".join(repr(known).split()).endswith("all 40.0 30.0 25.0 20.0 15.0 10.0 20.0 50%")
    assert replace(known, clean=replace(clean, mask=replace(clean.mask, ap=0))).kept() is None


def test_a_photos_blur_depends_on_the_seed_alone():
    class Echo:
        def predict(self, image, conf):
            return image

    photo = np.random.default_rng(0).integers(0, 256, (30, 30, 3), np.uint8)
    model = Blurring(Echo(), partial(corrupt, kind="glass", severity=2))
    first, again = (model.predict(photo, conf=0) for _ in range(2))
    assert (first == again).all()
    assert (first != replace(model, seed=1).predict(photo, conf=0)).any()


def test_a_subset_predicts_fewer_photos(photos):
    model = WhiteFinder()
    assert evaluate_blur(model, photos, photos=1).clean.images == 1
    assert len(model.confs) == 21
    with pytest.raises(CrispsegError, match="give a model"):
        evaluate_blur("predictions.json", photos)
    with pytest.raises(CrispsegError, match="at least 1"):
        evaluate_blur(model, photos, photos=0)


def test_the_report_plots_each_kind(result, tmp_path):
    page = write_report(result, tmp_path).read_text("utf-8")
    section = page[page.index("Under blur") :].split("</section>")[0]
    assert section.count("<polyline") == len(BLURS)
    assert f"{result.kept():.0f}%" in section


def test_a_notebook_gets_tables(result):
    assert f"<td>{result.kept():.0f}%</td>" in result._repr_html_()
    assert '<td class="name">boundary</td><td>100.0</td>' in result.clean._repr_html_()
    assert "<td>+0.0</td>" in compare(result.clean, result.clean)._repr_html_()
