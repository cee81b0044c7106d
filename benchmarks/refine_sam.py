"""SAM 2.1 tiny, the rival of `refine`: in transformers, or with its encoder on OpenVINO."""

import os
from collections.abc import Callable

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import Sam2ImageProcessor, Sam2Model, Sam2Processor

from crispseg import Mask

CHECKPOINT = "facebook/sam2.1-hiera-tiny"


class _Encoder(nn.Module):
    def __init__(self, sam: Sam2Model) -> None:
        super().__init__()
        self.sam = sam

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.sam.get_image_embeddings(pixels))


def _on_openvino(encoder: nn.Module) -> Callable[[Tensor], list[Tensor]]:
    """Compile at the processor's fastest float precision, which is bfloat16 where it has that."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino as ov

    example = torch.zeros(1, 3, 1024, 1024)
    with torch.no_grad():
        converted = ov.convert_model(torch.export.export(encoder, (example,)))
    converted.reshape(list(example.shape))
    compiled = ov.Core().compile_model(converted, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    return lambda pixels: [torch.from_numpy(x) for x in compiled(pixels.numpy()).to_tuple()]


class Sam:
    def __init__(self, openvino: bool = False) -> None:
        self._processor = Sam2Processor(Sam2ImageProcessor())
        self._sam = Sam2Model.from_pretrained(CHECKPOINT, dtype=torch.float32).eval()
        encoder = _Encoder(self._sam)
        self._encode = _on_openvino(encoder) if openvino else encoder

    @torch.inference_mode()
    def __call__(self, pixels: NDArray, boxes: NDArray) -> list[Mask]:
        """One mask for each xyxy box, as transformers' documentation asks for them."""
        inputs = self._processor(pixels, input_boxes=[boxes.tolist()], return_tensors="pt")
        answer = self._sam(
            image_embeddings=list(self._encode(inputs["pixel_values"])),
            input_boxes=inputs["input_boxes"],
            multimask_output=False,
        )
        (masks,) = self._processor.post_process_masks(answer.pred_masks, inputs["original_sizes"])
        return [Mask.from_array(mask[0].numpy()) for mask in masks]
