"""The mask heads that `--mask-head` chooses from, for Mask R-CNN's detector."""

from collections.abc import Callable

from torch import nn

from crispseg.models.heads.fcn import Fcn

MASK_HEADS: dict[str, Callable[[int, int, int, bool], nn.Module]] = {"fcn": Fcn}
"""A head is made from the crops' channels, its own width, the number of classes, and whether to use
batch norm. It maps (M, C, 14, 14) crops and (M,) labels to (M, 1, S, S) logits, for any S.
"""
