"""What each architecture is trained to minimise, as named terms that are summed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from crispseg.training.batches import Batch
from crispseg.training.losses.condinst import condinst_losses
from crispseg.training.losses.crisp import crisp_losses
from crispseg.training.losses.rcnn import maskrcnn_losses
from crispseg.training.losses.refinemask import refinemask_losses

LOSSES: dict[str, Callable[[Any, Batch], dict[str, Tensor]]] = {
    "crisp": crisp_losses,
    "condinst": condinst_losses,
    "refinemask": refinemask_losses,
    "maskrcnn": maskrcnn_losses,
    "maskrcnn-crf": maskrcnn_losses,
}
