"""torchvision's COCO Mask R-CNN (`maskrcnn_resnet50_fpn`), as weights for our `maskrcnn`."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection import maskrcnn_resnet50_fpn

from crispseg.errors import CrispsegError
from crispseg.options import MaskRcnnOptions
from crispseg.structures.coco_classes import COCO_CLASSES

OPTIONS = MaskRcnnOptions(**MaskRcnnOptions.paper, geometry="torchvision")

PREFIXES = {
    "backbone.fpn.": "fpn.",
    "roi_heads.box_head.": "box_head.layers.",
    "roi_heads.box_predictor.": "box_head.predictor.",
    "roi_heads.mask_head.": "fcn.convs.",
    "roi_heads.mask_predictor.conv5_mask.": "fcn.enlarge.",
    "roi_heads.mask_predictor.mask_fcn_logits.": "fcn.classes.",
}


def read_torchvision(file: Path) -> dict[str, Tensor]:
    """The state of a network with `OPTIONS` and COCO's 80 classes. No code in `file` is run."""
    model = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    try:  # torchvision's layers know the names that the published file has for them.
        model.load_state_dict(torch.load(file, "cpu", weights_only=True))
    except Exception as error:  # Unpickling another kind of file can raise anything.
        raise CrispsegError(
            f"{file} is not the COCO checkpoint of torchvision's maskrcnn_resnet50_fpn; "
            "give that file or a model folder"
        ) from error
    for norm in model.modules():
        # The checkpoint was trained with no epsilon, and ours has one.
        if isinstance(norm, nn.BatchNorm2d) and norm.running_var is not None:
            norm.weight.data *= norm.running_var.rsqrt()
            norm.running_var.fill_(1 - norm.eps)

    state = {}
    for key, value in model.state_dict().items():
        theirs = next((prefix for prefix in PREFIXES if key.startswith(prefix)), "")
        key = PREFIXES.get(theirs, "") + key.removeprefix(theirs)
        # Its rows are COCO's ids: 0 for the background, and gaps.
        if key.startswith("box_head.predictor."):
            value = value.unflatten(0, (91, -1))[[0, *COCO_CLASSES]].flatten(0, 1)
        elif key.startswith("fcn.classes."):
            value = value[list(COCO_CLASSES)].squeeze()
        state[key] = value
    return state
