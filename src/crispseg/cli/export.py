"""`crispseg export`: a model for ONNX Runtime or OpenVINO."""

from pathlib import Path


def export(
    *,
    format: str,
    out: Path,
    model: str | None = None,
    detector: str | None = None,
    int8: Path | None = None,
    labels: str | None = None,
) -> None:
    """Write a model that runs without PyTorch, after checking it against its source.

    Parameters
    ----------
    format
        onnx or openvino.
    out
        The directory to write: new, empty, or holding only an earlier export.
    model
        A model directory, or hf:OWNER/NAME. By default the one for COCO's 80 classes.
    detector
        A D-FINE, RT-DETRv2 or RF-DETR directory or repository, to find the boxes.
    int8
        A dataset or a directory of images on which to calibrate int8. By default, float32.
    labels
        The format to read, where that dataset's directory holds two.
    """
    from crispseg import exporting

    exporting.export(model, format=format, out=out, detector=detector, int8=int8, labels=labels)
    print(f"Wrote {out}. Use it with --model {out}")
