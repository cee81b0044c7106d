"""One annotated object, and the tests of its geometry that every format shares."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from crispseg.errors import CrispsegError
from crispseg.structures import Mask
from crispseg.structures.rle import MAX_OUTLINE, Rle, Size, compress, rasterise, read_runs

Id = int | str
Box = tuple[float, float, float, float]

MAX_VERTICES = 1_000_000
MAX_RLE_LENGTH = 20_000_000


class Annotation(Struct, gc=False):
    """One object. Its mask stays encoded until `mask()` or `rle()` is called."""

    label: int
    """An index into the dataset's classes."""
    size: Size
    """The image's (height, width)."""
    shape: tuple[bytes, ...] | str | None
    """Rings of packed float64 x, y pairs; or compressed RLE counts; or None for a box alone."""
    box: Box
    """xyxy, with exclusive far edges."""
    area: float
    """The annotation file's own figure where it agrees with the mask, as COCO's scoring expects."""
    crowd: bool = False
    """A region to ignore in training and scoring."""
    id: Id | None = None
    """The annotation file's id, in formats that have them."""
    score: float | None = None
    is_void: bool = False
    """An ignore region for every class. `crowd` is then True, `label` is a placeholder, and
    only the mask, not `box`, says which pixels to ignore."""
    is_rectangle: bool = False
    """A mask drawn with a rectangle tool, which `refine` treats as a box."""

    @property
    def has_mask(self) -> bool:
        return self.shape is not None

    @property
    def rings(self) -> list[NDArray[np.float64]]:
        """The (K, 2) polygons that the object was drawn with; none if it came as pixels."""
        if not isinstance(self.shape, tuple):
            return []
        return [np.frombuffer(ring).reshape(-1, 2) for ring in self.shape]

    def rle(self) -> Rle:
        """Return the mask as COCO's compressed RLE. An object with a box alone fills that box."""
        if isinstance(self.shape, str):
            return {"size": list(self.size), "counts": self.shape}
        return rasterise(self.rings or [rectangle(*self.box)], self.size)

    def mask(self) -> Mask:
        """Return the pixels of `rle()`."""
        return Mask.from_rle(self.rle())


def rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """Return the ring between two opposite corners."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def ellipse(x: float, y: float, rx: float, ry: float, radians: float = 0) -> list[float]:
    """Return a ring that strays under 0.05 pixels from the ellipse."""
    reach = max(abs(rx), abs(ry))
    if not np.abs([x, y, rx, ry, radians]).max() <= MAX_OUTLINE:
        raise CrispsegError(f"an ellipse's numbers must be finite and under {MAX_OUTLINE:,}")
    angles = np.linspace(0, 2 * np.pi, 4 * int(4 + 2.5 * reach**0.5), endpoint=False)
    points = (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * np.exp(1j * radians) + x + 1j * y
    return points.view(np.float64).tolist()


def rotate_polygon(polygon: list[float], x: float, y: float, radians: float) -> list[float]:
    """Rotate flat x, y pairs clockwise on screen about (`x`, `y`)."""
    if not np.abs([*polygon, radians]).max() <= MAX_OUTLINE:
        raise CrispsegError(f"a box's numbers must be finite and under {MAX_OUTLINE:,}")
    points, center = np.array(polygon, np.float64).view(np.complex128), complex(x, y)
    return ((points - center) * np.exp(1j * radians) + center).view(np.float64).tolist()


def pack_rings(rings: Sequence[Sequence[float]]) -> tuple[bytes, ...]:
    """Pack flat rings at a quarter of the memory of lists, leaving out those with no inside."""
    if sum(map(len, rings)) > 2 * MAX_VERTICES:
        raise CrispsegError(f"over the limit of {MAX_VERTICES:,} vertices; simplify the polygon")
    packed = []
    for ring in rings:
        count = len(ring)
        if count & 1:
            raise CrispsegError(f"a polygon has {count} numbers; it needs an x and a y a point")
        if count >= 6:
            packed.append(struct.pack(f"{count}d", *ring))
    return tuple(packed)


def checked_counts(counts: str | list[int], stated: Size, size: Size) -> str:
    """Return an RLE's counts as a string, having checked that they fill the image."""
    if len(counts) > MAX_RLE_LENGTH:
        raise CrispsegError(f"the RLE is over the limit of {MAX_RLE_LENGTH:,} characters or runs")
    if stated != size:
        raise CrispsegError(
            f"the RLE's size is {list(stated)} but the photo's [height, width] is {list(size)}; "
            "export the labels again"
        )
    runs, _ = read_runs({"size": size, "counts": counts})
    return counts if isinstance(counts, str) else compress(runs, size)["counts"]


UNSTATED = -1.0
NO_BOX: Box = (UNSTATED, UNSTATED, UNSTATED, UNSTATED)


def settle(found: Annotation, repair: Callable[[str], None]) -> bool:
    """Fill in or correct an object's box and area from its pixels; False if it covers none."""
    if found.score is not None and not math.isfinite(found.score):
        raise CrispsegError("the score is not a finite number; correct it")
    height, width = found.size
    finite = all(abs(edge) <= MAX_OUTLINE for edge in found.box)
    if found.shape is None:
        x0, y0, x1, y1 = found.box
        if not finite:
            raise CrispsegError(f"a box's numbers must be finite and under {MAX_OUTLINE:,}")
        box = (max(x0, 0.0), max(y0, 0.0), min(x1, float(width)), min(y1, float(height)))
        if found.score is not None:
            box = found.box
        elif box[2] <= box[0] or box[3] <= box[1]:
            return False
        elif max(-x0, -y0, x1 - width, y1 - height) > 0.5:
            repair("a box reached past the photo and was clipped")
        found.box, area = box, max(box[2] - box[0], 0) * max(box[3] - box[1], 0)
        if not 0 < found.area < math.inf:
            found.area = area
        return True
    rle = found.rle() if found.shape else None
    area = float(coco_mask.area(rle)) if rle else 0.0
    # A prediction is scored as it was made: an empty mask is a mistake, and its box is its own.
    predicted = found.score is not None
    if not rle or not (area or predicted):
        return False
    x, y, w, h = coco_mask.to_bbox(rle).tolist()
    true = (x, y, x + w, y + h)
    if found.box is NO_BOX:
        found.box = true
    elif not (finite and (predicted or _boxes_agree(found.box, true) or _drawn_box_agrees(found))):
        repair("a box disagreed with its mask and was recomputed")
        found.box = true
    if found.area == UNSTATED:
        found.area = area
    elif not (abs(found.area - area) <= _area_slack(area, w + h) or _drawn_area_agrees(found)):
        repair("an area disagreed with its mask and was recomputed")
        found.area = area
    return True


def _drawn_box_agrees(found: Annotation) -> bool:
    """A spike too thin to cover a pixel still counts in the box that a labelling tool records."""
    if not found.rings:
        return False
    points = np.concatenate(found.rings).clip(0, found.size[::-1])
    return bool(_boxes_agree(found.box, np.hstack([points.min(0), points.max(0)])))


def _drawn_area_agrees(found: Annotation) -> bool:
    """COCO and LVIS add up the areas of the rings, which counts an overlap twice."""
    if not found.rings:
        return False
    columns = (ring.T for ring in found.rings)
    area = sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in columns)
    extent = np.ptp(np.concatenate(found.rings), axis=0).sum()
    return bool(found.area > 0 and abs(found.area - area) <= _area_slack(area, extent) / 2)


def _boxes_agree(stated: ArrayLike, drawn: ArrayLike) -> Any:
    true = np.asarray(drawn)
    slack = 2 + 0.1 * (true[..., 2:] - true[..., :2])
    return (np.abs(stated - true) <= np.concatenate([slack, slack], axis=-1)).all(axis=-1)


def _area_slack(area: Any, extent: Any) -> Any:
    """Tools measure the polygon or count pixels by their own rule; those differ along the edge."""
    return 2 + 0.05 * area + extent


def plainly_sound(objects: Sequence[Annotation]) -> NDArray[np.bool_]:
    """Mark the polygons that `settle` would leave as they are, without rasterising any.

    Pixels inside a simple ring and its area differ by less than its length (Jarník), so a ring
    inside the image with more area than length covers a pixel. The rest need the exact test.
    """
    sound = np.zeros(len(objects), bool)
    shapes = {
        n: o.shape
        for n, o in enumerate(objects)
        if isinstance(o.shape, tuple) and o.shape and o.score is None
    }
    if not shapes:
        return sound
    drawn = [objects[row] for row in shapes]
    rings = [ring for shape in shapes.values() for ring in shape]
    lengths = np.fromiter(map(len, rings), np.int64, len(rings)) // 16
    starts = lengths.cumsum() - lengths
    counts = np.array(list(map(len, shapes.values())))
    first_ring = counts.cumsum() - counts
    x, y = np.frombuffer(b"".join(rings)).reshape(-1, 2).T.copy()
    stated = np.array([(*found.box, found.area, *found.size) for found in drawn])
    with np.errstate(all="ignore"):  # Infinities and NaN fail each comparison below.
        dx, dy = (_steps(values, starts, lengths) for values in (x, y))
        ring_areas = np.abs(np.add.reduceat(x * dy - y * dx, starts)) / 2
        ring_lengths = np.add.reduceat(np.sqrt(dx * dx + dy * dy), starts)
        area = np.add.reduceat(ring_areas, first_ring)
        first = starts[first_ring]
        box = np.stack([f.reduceat(v, first) for f in (np.minimum, np.maximum) for v in (x, y)], 1)
        extent = (box[:, 2:] - box[:, :2]).sum(axis=1)
        sound[list(shapes)] = (
            np.logical_or.reduceat(ring_areas > ring_lengths, first_ring)
            & (np.add.reduceat(ring_lengths, first_ring) < MAX_OUTLINE / 2)
            & (box[:, :2] >= -0.5).all(axis=1)
            & (box[:, 2:] <= stated[:, :4:-1] + 0.5).all(axis=1)
            & _boxes_agree(stated[:, :4], box)
            & (stated[:, 4] > 0)
            & (np.abs(stated[:, 4] - area) <= _area_slack(area, extent) / 2)
        )
    return sound


def _steps(
    values: NDArray[np.float64], starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return each vertex's step to the next one of its own ring."""
    following = np.roll(values, -1)
    following[starts + lengths - 1] = values[starts]
    return following - values
