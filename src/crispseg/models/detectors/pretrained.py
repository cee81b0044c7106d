"""Any object detector that transformers loads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from transformers import AutoImageProcessor, AutoModelForObjectDetection, logging

from crispseg.errors import CrispsegError


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back transformers' table of weights, whose one real problem we report ourselves."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class PretrainedDetector:
    """Runs in PyTorch, with the checkpoint's own preprocessing and postprocessing."""

    def __init__(self, folder: Path, name: str, device: str) -> None:
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        try:
            with _quietly():
                self.network, report = AutoModelForObjectDetection.from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True, **options
                )
                self.processor = AutoImageProcessor.from_pretrained(folder, **options)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            reason = str(error).strip().splitlines()[0]
            raise CrispsegError(
                f"transformers cannot load {name} as a detector: {reason}"
            ) from error
        if missing := sorted(report["missing_keys"]):  # transformers would leave these random.
            raise CrispsegError(f"{name} is not a whole detector: it has no {missing[0]}")
        self.network.to(device).eval()
        self.names: dict[int, str] = self.network.config.id2label

    @torch.inference_mode()
    def __call__(self, pixels: NDArray[np.uint8], conf: float) -> tuple[NDArray, NDArray, NDArray]:
        """Return (K, 4) xyxy boxes as shares of the photo, (K,) scores and (K,) keys of `names`."""
        image = Image.fromarray(pixels)
        try:
            inputs = self.processor(image, return_tensors="pt")
        except (ValueError, RuntimeError) as error:
            raise CrispsegError("the photo is too narrow for this detector; crop it") from error
        outputs = self.network(**inputs.to(self.network.device))
        canvas_size = self._compute_canvas_size(image, inputs["pixel_values"].shape[2:])
        (found,) = self.processor.post_process_object_detection(outputs, conf, [canvas_size])
        boxes, scores, labels = (found[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return boxes, scores, labels

    def _compute_canvas_size(
        self, image: Image.Image, padded_size: Sequence[int]
    ) -> tuple[float, float]:
        """The network input's height and width, as multiples of the resized image's.

        A processor with a `pad_size` pads the bottom and the right, and normalizes its training
        boxes by the padded size. YOLOS's returns no pixel mask from which to read the padding.
        """
        if not (self.processor.do_pad and self.processor.pad_size):
            return 1, 1
        unpadded = self.processor(image, do_pad=False, return_tensors="pt")["pixel_values"]
        return padded_size[0] / unpadded.shape[2], padded_size[1] / unpadded.shape[3]
