"""Which images are scored, and what a score says about them and about its threshold."""

import json

import numpy as np
import pytest

import crispseg
from crispseg import CrispsegError
from crispseg.datasets import Annotation, open_writer, read_dataset
from crispseg.datasets.signatures import add_perceptual_hashes, compute_signatures
from crispseg.evaluation import (
    Predicted,
    Predictions,
    compare,
    evaluate,
    evaluate_blur,
    score,
    write_report,
)
from crispseg.evaluation.selection import find_training_images
from crispseg.model_folder import get_bundled_training_images
from crispseg.structures import Instances, Mask
from crispseg.training_images import TrainingImages
from tests.evaluation.scenes import coco, square, write
from tests.stubs import command
from tests.textures import make_texture, write_textured_sample


class SquareModel:
    """Predicts the object of `write_textured_sample`, and records `samples` as trained on."""

    classes, conf = ("cat",), 0.25

    def __init__(self, samples=()):
        signatures = compute_signatures(samples)
        add_perceptual_hashes(signatures, samples, range(len(samples)))
        self.training_images = TrainingImages(signatures.tobytes())

    def predict(self, image, conf):
        mask = Mask.from_crop(np.ones((20, 20)), 20, 40, image.shape[:2])
        return Instances([mask.box], [0.9], [0], [mask], self.classes, mask.size)


def write_split(directory, seeds, suffix=".png", format="coco"):
    paths = {seed: directory / f"{directory.name}{seed}{suffix}" for seed in seeds}
    samples = [write_textured_sample(path, make_texture(seed)) for seed, path in paths.items()]
    with open_writer(format, directory, ("cat",)) as writer:
        for sample in samples:
            writer.add(sample)
    return samples


@pytest.mark.parametrize("split", [None, "val"])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_renamed_or_recompressed_training_images_are_excluded(tmp_path, split, suffix):
    model = SquareModel(write_split(tmp_path / "original", range(3)))
    write_split(tmp_path / "data/valid", range(5), suffix)
    scores = evaluate(model, tmp_path / "data", split=split)
    assert (scores.images, scores.to_dict()["excluded_images"]) == (2, {"training": 3})
    assert "trained on, not scored: 3." in repr(scores)


def test_training_images_are_scored_only_on_request(tmp_path):
    model = SquareModel(write_split(tmp_path / "train", range(3)))
    with pytest.raises(CrispsegError, match="trained on all 3 images"):
        evaluate(model, tmp_path)
    for options in ({"split": "train"}, {"include_training": True}):
        scores = evaluate(model, tmp_path, **options)
        assert (scores.images, "may be too high" in repr(scores)) == (3, True)


def test_a_comparison_excludes_either_sides_training_images(tmp_path, monkeypatch, capsys):
    samples = write_split(tmp_path / "valid", range(5))
    models = {"first": SquareModel(samples[:1]), "second": SquareModel(samples[1:3])}
    monkeypatch.setattr(crispseg, "load", lambda name, **_: models[name], raising=False)
    assert command("eval", tmp_path, "--model", "first", "--against", "second", "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert [printed[side]["images"] for side in models] == [2, 2]
    result = compare(*(evaluate(model, tmp_path) for model in models.values()))
    assert (result.first.images, result.second.images, result.mask.first) == (2, 2, 100)


def test_blur_scores_exclude_training_images(tmp_path):
    model = SquareModel(write_split(tmp_path, range(3))[:2])
    assert evaluate_blur(model, tmp_path, kinds=["box"]).clean.images == 1


def test_val_images_that_are_also_in_train_are_excluded(tmp_path):
    write_split(tmp_path / "train", range(3))
    write_split(tmp_path / "val", range(2, 5), ".jpg")
    scores = evaluate(SquareModel(), tmp_path)
    assert (scores.images, scores.excluded_images) == (2, {"duplicate": 1})
    ids = [sample.id for sample in read_dataset(tmp_path).splits["val"]]
    results = [{"image_id": x, "category_id": 1, "bbox": [40, 20, 20, 20], "score": 1} for x in ids]
    scores = evaluate(write(tmp_path / ".results.json", results), tmp_path)
    assert (scores.images, scores.box.ap) == (2, 100)


def test_results_that_use_file_stems_as_ids_are_scored(tmp_path):
    write_split(tmp_path / "data", range(2), format="labelme")
    box = {"category_id": 1, "bbox": [40, 20, 20, 20], "score": 1}
    results = write(tmp_path / "results.json", [{"image_id": "data1"} | box])
    scores = evaluate(results, tmp_path / "data")
    assert (scores.images, scores.record.outcomes["box"].images.tolist()) == (2, [1])


def test_a_coco_training_image_is_known_by_its_file_name_not_its_id(tmp_path):
    record = get_bundled_training_images()
    assert 790 in record.get_coco_ids()
    names = ["000000000790.jpg", "COCO_val2014_000000000790.jpg", "790.jpg", "000000000791.jpg"]
    samples = [write_textured_sample(tmp_path / name, make_texture(0)) for name in names]
    samples.append(write_textured_sample(tmp_path / "hd" / names[0], make_texture(0, (720, 1280))))
    for sample in samples:
        sample.id = 790
    assert find_training_images(samples, record) == {0, 1}


def test_a_model_with_no_record_says_so(tmp_path):
    write_split(tmp_path, range(2))
    model = SquareModel()
    model.training_images = TrainingImages(is_complete=False)
    assert "do not record their training images" in repr(evaluate(model, tmp_path))


@pytest.mark.parametrize(("split", "image_count"), [(None, 5), ("val", 1)])
def test_unlabeled_images_are_excluded_and_counted(tmp_path, split, image_count):
    write_split(tmp_path, range(5), format="labelme")
    for seed in (5, 6):
        write_textured_sample(tmp_path / f"{seed}.png", make_texture(seed))
    scores = evaluate(SquareModel(), tmp_path, split=split)
    assert (scores.images, scores.excluded_images) == (image_count, {"unlabeled": 2})
    assert (scores.mask.ap, scores.predictions) == (100, image_count)


@pytest.mark.parametrize(("top", "expected_ap"), [(100, 100), (60, 50)])
def test_a_void_region_ignores_any_class_but_only_inside_its_mask(tmp_path, top, expected_ap):
    sample = write_textured_sample(tmp_path / "a.png", make_texture(0), label=1)
    border = np.ones(sample.size, bool)
    border[10:100, 10:150] = False
    void = Mask.from_array(border)
    counts = void.to_rle()["counts"]
    sample.objects.append(
        Annotation(0, void.size, counts, void.box, void.area, crowd=True, is_void=True)
    )
    masks = [Mask.from_crop(np.ones((20, 20)), y, 40, sample.size) for y in (top, 20)]
    instances = Instances([x.box for x in masks], [0.9, 0.8], [0, 0], masks, ("cat",), void.size)
    predictions = Predictions(("cat",), [Predicted.from_instances(instances)])
    scores = score(predictions, ("dog", "cat"), [sample], "val")
    assert [measure.ap for measure in scores.measures.values()] == [expected_ap] * 3


def test_a_files_threshold_is_reported_beside_its_score(tmp_path):
    data, content = write(tmp_path / "labels.json", coco([square()])), coco([square(score=0.9)])
    file = write(tmp_path / "out/a.json", content | {"info": {"confidence_threshold": 0.73}})
    scores = evaluate(file, data)
    assert (scores.to_dict()["conf"], evaluate(file, data, conf=0.8).conf) == (0.73, 0.8)
    assert "threshold 0.73 understates AP" in repr(scores)
    assert "Second: Scored from confidence threshold 0.73" in repr(compare(scores, scores))
    scores = evaluate(write(file, content | {"info": "anything"}), data)
    assert (scores.conf, "the lowest score is 0.900" in repr(scores)) == (None, True)


def test_a_report_uses_the_models_threshold_and_no_image_enters_its_directory(tmp_path):
    sample = write_textured_sample(tmp_path / "a.png", make_texture(0), left=80)
    with open_writer("coco", tmp_path, ("cat",)) as writer:
        writer.add(sample)
    scores = evaluate(SquareModel(), tmp_path)
    write(tmp_path / "model/crispseg.json", {})
    names = "scores", "model", "model/scores"
    pages = [write_report(scores, tmp_path / name).read_text("utf-8") for name in names]
    assert ["data:image" in page for page in pages] == [True, False, False]
    assert "and confidence threshold 0.250" in pages[0]
