"""Deciding whether labels were drawn on a photo upright or as it is stored, and turning them."""

from msgspec.structs import replace

from crispseg.datasets.findings import Findings
from crispseg.datasets.sample import Sample, wrong_size
from crispseg.datasets.shapes import Annotation, Box
from crispseg.errors import CrispsegError
from crispseg.media import read_header, turn_upright
from crispseg.structures import Mask
from crispseg.structures.rle import Size


def match_photo(sample: Sample, findings: Findings) -> None:
    """Bring `sample` into its photo's upright frame, going by the size that its labels record."""
    try:
        header = read_header(sample.photo(), sample.page or 0)
    except CrispsegError:
        return  # Scoring needs only the labels. Whatever asks for the pixels gets this error.
    file, name = sample.source or sample.path, sample.path.name
    if sample.size == header.size:
        if header.orientation > 1 and header.size == header.stored_size and sample.objects:
            doubt = "a turned photo's size cannot tell how it was labelled; taken as upright"
            findings.warn(doubt, file, name)
    elif sample.size == header.stored_size:
        sample.objects = [_turn(found, header.orientation, header.size) for found in sample.objects]
        sample.size = header.size
        findings.repair(
            "labels drawn on a photo's unrotated pixels were turned upright", file, name
        )
    else:
        findings.problem(wrong_size(sample.size, header.size), file, name)


def _turn(found: Annotation, orientation: int, size: Size) -> Annotation:
    turned = replace(found, size=size, box=_turn_box(found.box, orientation, size))
    if found.has_mask:
        # Pixels are turned, not vertices: the rasteriser rounds differently in a mirror.
        mask = found.mask()
        left, top, _, _ = _turn_box(mask.box, orientation, size)
        crop = turn_upright(mask.crop, orientation) if mask.area else mask.crop
        turned.shape = Mask.from_crop(crop, int(top), int(left), size).to_rle()["counts"]
    return turned


def _turn_box(box: Box, orientation: int, size: Size) -> Box:
    x0, y0, x1, y1 = (box[1], box[0], box[3], box[2]) if orientation >= 5 else box
    if orientation in (2, 3, 6, 7):
        x0, x1 = size[1] - x1, size[1] - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = size[0] - y1, size[0] - y0
    return x0, y0, x1, y1
