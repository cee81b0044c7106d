"""How `fixtures.tar.xz` was made. It runs only at commit 415b15e, with PyTorch 2.14:

    python generate.py OUTPUT_DIRECTORY    # with that checkout's root on PYTHONPATH
    tar -C OUTPUT_DIRECTORY -cf - . | xz -9e > fixtures.tar.xz

That commit's own code trains, saves and exports each model. So that the files compress, every
large tensor is constrained during training to repeat with a period of `PERIOD` elements.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from msgspec import structs
from torch import nn

import crispseg
from crispseg.model_folder import open_folder, write_json
from crispseg.models.networks import make_network, read_network
from crispseg.training import int8, launch, learner, trainer
from tests.training.scenes import STILL, TINY, draw, write_dataset

PERIOD = 251
MAX_UNTIED_SIZE = 1024
COMMON = TINY | STILL | {"steps": 80, "validate_every": 80, "average": 0, "frozen_stages": 4}
COMMON |= {"learning_rate": 1e-2, "warmup_steps": 3, "blur": 0, "backbone": "test_resnet"}
RCNN = {"mask_rois": 3, "rois": 32, "proposals": 50, "box_width": 64, "mask_width": 32}
SETTINGS = {
    "crisp": {"backbone": "mobilenet", "deblur": True, "cached_steps": 0, "backbone_rate": 1},
    "condinst": {"tower_depth": 1, "branch_depth": 1, "branch_width": 16},
    "maskrcnn": RCNN,
    "maskrcnn-crf": RCNN | {"crf_holdout": 0, "transform": 0},
    "refinemask": RCNN,
}


def tie_elements(tensor, period, reduce):
    indices = torch.arange(tensor.numel()) % period
    values = tensor.new_zeros(period)
    values.scatter_reduce_(0, indices, tensor.flatten(), reduce, include_self=False)
    return values.bfloat16().float()[indices].view(tensor.shape)


def get_periods(network):
    """Batch-norm scales are uniform, so that an export's folded weights still repeat."""
    scales = {x.weight for x in network.modules() if isinstance(x, nn.BatchNorm2d)}
    return {
        weight: 1 if weight in scales else PERIOD
        for name, weight in network.named_parameters()
        if (weight in scales or weight.numel() > MAX_UNTIED_SIZE) and not name.startswith("edges.")
    }


def calibrate_batch_norm(layer, inputs):
    layer.running_mean.fill_(inputs[0].mean())
    layer.running_var.fill_(inputs[0].var())


@torch.no_grad()
def make_periodic_network(options, class_count, _pretrained):
    network = make_network(options, class_count).eval()
    for weight, period in get_periods(network).items():
        values = weight.std() * torch.randn(period) if period > 1 else torch.ones(1)
        weight.copy_(values[torch.arange(weight.numel()) % period].view_as(weight).bfloat16())
    hooks = []
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and not name.startswith("edges."):
            layer.bias.zero_()
            hooks.append(layer.register_forward_pre_hook(calibrate_batch_norm))
    image = torch.from_numpy(draw(0)[0])[None]
    network.image_graph(image)
    if options.arch == "crisp":
        from crispseg.models.tracing import examples

        network.judge(image)
        network.masker(*examples([((s[0] or 2, *s[1:]), t) for s, t in network.graphs()["head"]]))
    for hook in hooks:
        hook.remove()
    for weight, period in get_periods(network).items():
        if weight.requires_grad:
            weight.register_hook(lambda x, period=period: tie_elements(x, period, "mean"))
    return network


def tie_and_update_ema(self, decay, update_ema=learner.Learner._follow):
    for weight, period in get_periods(self.network).items():
        if weight.requires_grad:
            weight.data.copy_(tie_elements(weight.data, period, "mean"))
    update_ema(self, decay)


def interrupt_at_step_3(self, _interrupted, agree=trainer.Trainer._agree):
    return agree(self, self.step == 3)


def write_predictions(directory):
    model = crispseg.load(directory, device="cpu")
    records = {}
    for name in "train/0.png", "val/4.png":
        instances = model.predict(root / "data" / name)
        records[name] = {
            "labels": instances.labels.tolist(),
            "scores": instances.scores.tolist(),
            "boxes": instances.boxes.tolist(),
            "masks": [mask.to_rle() for mask in instances.masks],
        }
        print(directory.name, name, instances.labels, instances.scores, instances.areas)
    (root / f"{directory.name}.json").write_text(json.dumps(records))


root = Path(sys.argv[1])
data = write_dataset(root / "data", range(4), [4, 5])
launch.make_network, learner.Learner._follow = make_periodic_network, tie_and_update_ema
for architecture, settings in SETTINGS.items():
    run = root / architecture
    launch.run(data, COMMON | settings | {"arch": architecture}, out=run, device="cpu")
    for path in run.iterdir():
        if path.name not in ("crispseg.json", "model.safetensors"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_predictions(run)

run = shutil.copytree(root / "maskrcnn", root / "maskrcnn-int8")
source = open_folder(run)
samples = crispseg.read_dataset(data).splits["train"]
write_json(run / "int8.json", int8.calibrate(read_network(source), source.settings, samples), 0)
write_json(run / "crispseg.json", structs.replace(source.settings, int8=True))
write_predictions(run)

for architecture, format in ("crisp", "onnx"), ("refinemask", "openvino"):
    export = root / f"{architecture}-{format}"
    write_predictions(crispseg.export(root / architecture, format=format, out=export))

trainer.Trainer._agree = interrupt_at_step_3
try:
    settings = COMMON | SETTINGS["crisp"] | {"steps": 4, "average": 0.99}
    launch.run(data, settings, out=root / "crisp-interrupted", device="cpu")
except KeyboardInterrupt:
    pass
