"""transformers' D-FINE, RT-DETRv2 and RF-DETR as graphs that `torch.export` captures."""

import os
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Resampling
from torch import Tensor, nn
from transformers import RfDetrImageProcessor, RTDetrImageProcessor
from transformers.models.rf_detr.modeling_rf_detr import RfDetrDinov2Embeddings

from crispseg.detector_config import ConversionError, DetectorConfig
from crispseg.models.detectors.pretrained import PretrainedDetector
from crispseg.models.graphs import Input

# transformers' assertions on tensor shapes become operators that ONNX lacks.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"

CHECK_IMAGE_COUNT = 8
MAX_QUERY_ERROR = 1e-3
"""The tolerance for a query's scores and normalized box coordinates."""
MIN_MATCHED_FRACTION = 0.9


class DetectorGraph(nn.Module):
    """A resized (1, H, W, 3) image in 0..255 to (Q, C) scores and (Q, 4) normalized cxcywh."""

    scale: Tensor
    offset: Tensor

    def __init__(self, detector: PretrainedDetector) -> None:
        super().__init__()
        processor = detector.processor
        if type(processor) not in (RTDetrImageProcessor, RfDetrImageProcessor):
            raise ConversionError(f"its image processor is a {type(processor).__name__}")
        size = (processor.size.height, processor.size.width)
        is_padded = processor.do_pad and processor.pad_size
        is_bilinear = processor.resample == Resampling.BILINEAR
        if not (processor.do_resize and all(size) and is_bilinear) or is_padded:
            raise ConversionError(
                "its image processor must resize bilinearly to a fixed height and width, "
                "with no pad_size"
            )
        antialias = type(processor) is RTDetrImageProcessor
        self.config = DetectorConfig(detector.names, size, antialias)
        self.inputs: tuple[Input, ...] = (((1, *size, 3), torch.float32),)

        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        factor = processor.rescale_factor if processor.do_rescale else 1
        self.register_buffer("scale", factor / torch.tensor(std))
        self.register_buffer("offset", torch.tensor(mean) / torch.tensor(std))
        self.network = detector.network
        self.eval().requires_grad_(False)
        _precompute_position_embeddings(self.network, *size)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network((image * self.scale - self.offset).permute(0, 3, 1, 2))
        return outputs.logits[0].sigmoid(), outputs.pred_boxes[0]

    @torch.inference_mode()
    def check_conversion(self, converted: Callable[[NDArray], list[NDArray]]) -> None:
        """Raise unless `converted` gives this graph's queries, in any order, on a random image.

        Rounding can swap two nearly tied proposals, which changes every query through
        self-attention. A conversion fault affects all images, so one that matches is enough.
        """
        rng = np.random.default_rng(0)
        for _ in range(CHECK_IMAGE_COUNT):
            image = 255 * rng.random(self.inputs[0][0], np.float32)
            expected = torch.cat(self(torch.from_numpy(image)), 1).numpy()
            actual = np.hstack(converted(image))
            errors = [np.abs(actual - query).max(1).min() for query in expected]
            if np.quantile(errors, MIN_MATCHED_FRACTION) <= MAX_QUERY_ERROR:
                return
        raise ConversionError("its outputs differ from PyTorch's")


def _precompute_position_embeddings(network: nn.Module, height: int, width: int) -> None:
    """OpenVINO's antialiased bicubic resize differs from PyTorch's, so keep it out of the graph."""
    for module in network.modules():
        if isinstance(module, RfDetrDinov2Embeddings):
            patches = module.patch_embeddings(torch.zeros(1, 3, height, width))
            tokens = torch.cat((module.cls_token, patches), 1)
            embeddings = module.interpolate_pos_encoding(tokens, height, width)
            module.interpolate_pos_encoding = lambda *_, constant=embeddings: constant  # type: ignore[method-assign]
