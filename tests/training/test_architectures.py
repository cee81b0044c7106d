"""Each architecture learns two photos, and its folder predicts what the network did."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs
from torchvision.models.detection import maskrcnn_resnet50_fpn

import crispseg
from benchmarks import reference
from crispseg.errors import CrispsegError
from crispseg.evaluation import score
from crispseg.inference.crf import Crf
from crispseg.inference.pipelines.condinst import select
from crispseg.inference.pipelines.trained import Frame
from crispseg.inference.pyramid import Pyramid
from crispseg.inference.suppression import apply_mask_nms
from crispseg.model_folder import FORMAT_VERSION, Trained, open_folder
from crispseg.models.heads.table import MASK_HEADS
from crispseg.models.layers import ClassLogits
from crispseg.models.networks import make_network, read_network
from crispseg.options import ARCHITECTURES, MaskRcnnOptions, RefineMaskOptions
from crispseg.structures import Mask
from crispseg.structures.coco_classes import COCO_CLASSES
from crispseg.training import int8
from crispseg.training.run_folder import RunFolder, read_checkpoint
from crispseg.training.starts import Start, read_start
from crispseg.training.validation import pipeline_of, validate
from tests.training.scenes import CLASSES, TINY, draw


@pytest.fixture(params=ARCHITECTURES)
def overfitted(request, overfit):
    return overfit(request.param)


def test_two_photos_are_learned(overfitted):
    assert overfitted.scores.mask.ap50 == 100
    assert overfitted.scores.mask.ap >= 70


def test_the_folder_reloads_to_equal_outputs(overfitted, skip_compilation):
    settings = open_folder(overfitted.folder).settings
    # The same graphs are converted for `maskrcnn`, and CondInst's in the export and format-1 tests.
    if settings.architecture in ("maskrcnn-crf", "condinst"):
        skip_compilation()
    elif settings.architecture == "refinemask":
        skip_compilation("image", "boxes")
    network = make_network(settings.options, 2).eval()
    network.load_state_dict(read_checkpoint(overfitted.folder)["learner"]["average"])
    model = crispseg.load(overfitted.folder, device="cpu")
    assert (model.classes, model.category_ids, model.precision) == (CLASSES, (7, 9), "float32")

    pixels, _ = draw(0)
    assert sorted(model.predict(pixels).names) == list(CLASSES)
    assert model.predict(pixels, classes="wedge").names.tolist() == ["wedge"]
    for photo in (pixels, pixels[3:90, 9:100].repeat(2, 1)):
        found = model.predict(photo, conf=0.3)
        expected = apply_mask_nms(pipeline_of(network, settings)(Pyramid(photo), 0.3, [0, 1]))
        assert found.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.05)
        assert all(a.iou(b) > 0.995 for a, b in zip(found.masks, expected.masks, strict=True))
    for size in ((1, 1), (17, 900)):
        assert model.predict(np.zeros((*size, 3), np.uint8), conf=0).size == size
    assert not len(model.predict(pixels, conf=1))


@pytest.mark.parametrize("arch", ["condinst", "refinemask", "maskrcnn", "maskrcnn-crf"])
def test_the_fast_mask_heads_equal_the_plain_ones(overfit, arch):
    folder = open_folder(overfit(arch).folder)
    network, options = read_network(folder), folder.settings.options
    pipeline = pipeline_of(network, folder.settings)
    # Larger than the network's input and not of its shape, so that every resize matters.
    pixels = np.pad(draw(0)[0], ((0, 0), (40, 9), (0, 0)), "edge").repeat(2, 0).repeat(2, 1)
    frame = Frame.of(Pyramid(pixels), 0.49)
    if options.arch == "condinst":
        scores, boxes, *outputs = pipeline.image(frame.pixels)
        rows, _ = select(scores, boxes, outputs[2], 0.2, [0, 1], options)
        inputs = [*pipeline.branch(*outputs[3:]), *(x[rows] for x in outputs[:3])]
        expected = reference.condinst_masks(network, frame, *map(torch.tensor, inputs))
    else:
        boxes, _, labels, maps = pipeline.detect(frame, 0.05, [0, 1])
        inputs = [maps, boxes[:1], labels[:1]]  # One, so that the semantic head runs on a part.
        arguments = frame, reference.convert_to_tensors(maps), *map(torch.tensor, inputs[1:])
        if options.arch == "refinemask":
            expected = reference.refinemask_masks(network, *arguments)
        else:
            crf = Crf.of(options) if options.arch == "maskrcnn-crf" else Crf(omega=0)
            expected = reference.crf_masks(network, crf, *arguments)
    fast = list(pipeline.masks(frame, *inputs))
    assert fast[0].area > 1000
    assert all((np.array(a) != b).sum() <= 2 for a, b in zip(fast, expected, strict=True))


def test_a_model_of_one_class_compiles_at_another_size(tmp_path, skip_compilation):
    skip_compilation("image")  # It does not depend on the classes or the size.
    settings = Trained(FORMAT_VERSION, "maskrcnn", ("cell",), ("c",), MaskRcnnOptions(channels=8))
    RunFolder(tmp_path, resume=False).save_model(settings, make_network(settings.options, 1), 0)
    model = crispseg.load(tmp_path, size=128, device="cpu")
    assert (model.size, model.category_ids) == (128, ("c",))
    assert model.predict(draw(0)[0]).classes == ("cell",)
    with pytest.raises(CrispsegError, match="finds its own boxes"):
        crispseg.load(tmp_path, detector="facebook/detr-resnet-50")


def test_int8_is_kept_only_if_validation_ap_is_within_one(
    overfit, two_photos, monkeypatch, skip_compilation
):
    skip_compilation("image")  # It has no layer wide enough for int8.
    folder = open_folder(overfit("maskrcnn").folder)
    network, samples = read_network(folder), crispseg.read_dataset(two_photos).samples
    scores = validate(pipeline_of(network, folder.settings), samples[:2], "val", kinds=["mask"])
    monkeypatch.setattr(int8, "score", lambda *args: int8_scores.append(score(*args)) or scores)
    int8_scores = []
    plan = int8.int8_plan(network, folder, samples, scores)
    assert int8_scores[0].mask.ap50 == 100
    assert "box_head.layers.fc6" in plan.weights
    assert not any(name.startswith("backbone") for name in plan.weights)

    with pytest.raises(CrispsegError, match="no int8 ranges"):
        crispseg.load(folder.path, device="cpu", precision="int8")
    worse = replace(scores, mask=replace(scores.mask, ap=scores.mask.ap - 1.1))
    monkeypatch.setattr(int8, "score", lambda *_: worse)
    assert int8.int8_plan(network, folder, samples, scores) is None


def _early_name(key):
    key = re.sub(r"(_blocks\.\d)\.0|(head\.conv)\.0\.0", r"\1\2", key)
    return re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", key)


@torch.inference_mode()
def test_torchvisions_checkpoint_gives_torchvisions_outputs(tmp_path):
    torch.manual_seed(0)
    limits = {"min_size": 160, "max_size": 224, "box_detections_per_img": 6}
    limits |= {"rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_test": 40}
    theirs = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, **limits).eval()
    for norm in (x for x in theirs.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.eps = 1e-30  # The published model's is 0.
        norm.running_var.uniform_(1e-4, 1e-3)
        norm.weight.copy_(0.7 * norm.running_var.sqrt())
        norm.running_mean.normal_(0, 0.1)
    predictor = theirs.roi_heads.box_predictor.cls_score
    predictor.weight *= 20
    predictor.bias[[row for row in range(1, 91) if row not in COCO_CLASSES]] = -1e3
    theirs.rpn.head.bbox_pred.weight *= 3
    # The published file has the names of an early torchvision, and no counts of batches.
    state = {k: v for k, v in theirs.state_dict().items() if "num_batches" not in k}
    state = {_early_name(key): value for key, value in state.items()}
    torch.save(state, tmp_path / "coco.pth")

    start = read_start(tmp_path / "coco.pth")
    options = structs.replace(start.options, short_side=160, proposals=40, max_objects=6)
    network = make_network(options, 80).eval()
    assert start.fill(network, start.classes) == 1
    pixels = np.pad(draw(0)[0], ((32, 32), (48, 48), (0, 0)), "reflect")
    settings = Trained(FORMAT_VERSION, "maskrcnn", start.classes, tuple(COCO_CLASSES), options)
    found = pipeline_of(network, settings)(Pyramid(pixels), 0.05, range(80))
    (expected,) = theirs([torch.tensor(pixels).permute(2, 0, 1) / 255])
    drawn = (expected["masks"] >= 0.5).flatten(1).any(1)  # We leave out empty masks.
    expected = {name: column[drawn] for name, column in expected.items()}
    assert len(found) >= 3
    assert [settings.category_ids[k] for k in found.labels] == expected["labels"].tolist()
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.01)
    for mask, other in zip(found.masks, expected["masks"][:, 0] >= 0.5, strict=True):
        assert mask.iou(Mask.from_array(other.numpy())) > 0.995

    for arch in ("refinemask", "maskrcnn-crf"):
        kind = ARCHITECTURES[arch]
        knobs = {k: v for k, v in start.knobs(arch).items() if k in kind.__struct_fields__}
        start.fill(built := make_network(kind(**knobs), 80), start.classes)
        for part in ("backbone", "fpn", "rpn", "box_head"):
            states = (x.get_submodule(part).state_dict() for x in (built, network))
            torch.testing.assert_close(*states, rtol=0, atol=0)


def test_another_file_is_no_checkpoint(tmp_path):
    (tmp_path / "a.pth").write_text("hello")
    with pytest.raises(CrispsegError, match="not the COCO checkpoint"):
        read_start(tmp_path / "a.pth")


def test_a_start_carries_each_class_over_by_name():
    old = make_network(MaskRcnnOptions(), 3)
    start = Start(old.options, ("cat", "Dog", "bird"), old.state_dict())
    new, other = make_network(MaskRcnnOptions(), 2), make_network(RefineMaskOptions(), 2)
    untouched = new.fcn.classes.weight[0].clone()
    assert 0.99 < start.fill(new, ("fox", "dog")) < 1
    assert 0.9 < start.fill(other, ("fox", "owl")) < 0.99
    assert (new.fcn.classes.weight == torch.stack([untouched, old.fcn.classes.weight[1]])).all()
    before, after = (x.box_head.predictor.bbox_pred.weight.view(-1, 4, 256) for x in (old, new))
    assert (after[[0, 2]] == before[[0, 2]]).all()
    assert (after[1] != before[1]).any()


def test_a_new_mask_head_is_one_class_and_one_row(
    two_photos, tmp_path, monkeypatch, skip_compilation
):
    class Plain(torch.nn.Module):
        def __init__(self, channels, width, classes, norm):
            super().__init__()
            self.classes = ClassLogits(channels, classes)

        def forward(self, crops, labels):
            return self.classes(crops, labels)

    knobs = TINY | {"arch": "maskrcnn", "mask_head": "plain", "steps": 1, "device": "cpu"}
    with pytest.raises(crispseg.CrispsegError, match="choose from fcn"):
        crispseg.train(two_photos, out=tmp_path, **knobs)
    skip_compilation("image", "boxes")
    monkeypatch.setitem(MASK_HEADS, "plain", Plain)
    model = crispseg.train(two_photos, out=tmp_path, **knobs)
    assert model.predict(draw(0)[0], conf=0).areas.any()
