"""A large photo searched in overlapping tiles, with the pieces of each object joined.

Two tiles both see their overlap, so pieces are compared there alone: those of one object agree
on it, however large the object, and those of two touching objects do not.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from crispseg.inference.suppression import stack_mask_boxes
from crispseg.inference.tile_merging import merge_whole_image_pass
from crispseg.structures import Instances, Mask
from crispseg.structures.rle import Size

SMALLEST_TILE = 32
OVERLAP = 0.25
"""The least share of a tile's side that its neighbour also sees."""
EDGE = 0.02
"""A mask that ends within this share of a tile's side from its edge was cut there."""
SAME_IOU = 0.5
"""Pieces of one class that agree this well on an overlap are one object."""
SURE = 0.7
"""So are pieces of two classes with this IoU, and a cut piece with this share inside another."""

_Box = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class _Tile:
    box: _Box
    clear: _Box
    """The box, less a margin along each edge that is not the photo's."""
    core: _Box
    """The pixels that no other tile sees farther from an edge. Cores divide the photo."""


@dataclass(frozen=True, eq=False)
class _Piece:
    """What one tile found of an object, in the photo's pixels."""

    tile: _Tile
    mask: Mask
    box: NDArray[np.float32]
    score: float
    label: int
    is_truncated: bool = False
    """Set on a joined object that no tile saw completely."""


def predict_in_tiles(
    predict: Callable[[NDArray[np.uint8]], Instances],
    pixels: NDArray[np.uint8],
    side: int,
    whole: Instances | None = None,
) -> Instances:
    """Call `predict` on tiles of `side` pixels, and return the photo's objects, best first.

    `whole` holds the detections of a pass over the whole image, which are merged in.
    """
    size = (pixels.shape[0], pixels.shape[1])
    if max(size) <= side:
        return predict(pixels) if whole is None else whole
    reached_detection_limit = False
    tiles: dict[tuple[int, int], list[_Piece]] = {}
    for place, tile in _lay_tiles(size, side):
        left, top, right, bottom = tile.box.tolist()
        found = predict(np.ascontiguousarray(pixels[top:bottom, left:right]))
        reached_detection_limit |= found.reached_detection_limit
        boxes = found.boxes + np.array([left, top] * 2, np.float32)
        columns = zip(found.masks, boxes, found.scores.tolist(), found.labels.tolist(), strict=True)
        tiles[place] = [
            _Piece(tile, Mask(mask.crop, mask.top + top, mask.left + left, size), *others)
            for mask, *others in columns
            if mask.area
        ]
    objects = [_joined(group) for group in _groups(tiles) if not all(map(_is_scrap, group))]
    objects.sort(key=lambda piece: -piece.score)
    tiled = Instances(
        np.array([piece.box for piece in objects]),
        np.array([piece.score for piece in objects]),
        np.array([piece.label for piece in objects]),
        tuple(piece.mask for piece in objects),
        found.classes,
        size,
        reached_detection_limit=reached_detection_limit,
    )
    if whole is None:
        return tiled
    is_truncated = np.array([piece.is_truncated for piece in objects], bool)
    fits_in_tile = _check_fit_in_tile(stack_mask_boxes(whole.masks), size, side)
    return merge_whole_image_pass(tiled, is_truncated, whole, fits_in_tile)


def _check_fit_in_tile(boxes: NDArray[np.int64], size: Size, side: int) -> NDArray[np.bool_]:
    """Return whether each of the (N, 4) `boxes` lies inside the clear part of some tile."""
    fits = np.ones(len(boxes), bool)
    for axis, length in enumerate(size[::-1]):
        starts, stops = np.array(_spans(length, side))[:, 1].T
        fits &= ((boxes[:, [axis]] >= starts) & (boxes[:, [axis + 2]] <= stops)).any(1)
    return fits


def _spans(length: int, side: int) -> list[NDArray[np.int64]]:
    """Along one axis, each tile's start and stop: of its box, its clear part and its core."""
    count = 1 + math.ceil(max(length - side, 0) / ((1 - OVERLAP) * side))
    starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
    cuts = [0, *((first + side + second) // 2 for first, second in pairwise(starts)), length]
    margin, spans = math.ceil(EDGE * side), []
    for start, core in zip(starts, pairwise(cuts), strict=True):
        stop = min(start + side, length)
        clear = start + margin * (start > 0), stop - margin * (stop < length)
        spans.append(np.array([(start, stop), clear, core]))
    return spans


def _lay_tiles(size: Size, side: int) -> Iterator[tuple[tuple[int, int], _Tile]]:
    rows, columns = (enumerate(_spans(length, side)) for length in size)
    for (row, down), (column, across) in product(rows, columns):
        yield (row, column), _Tile(*np.stack([across, down], 2).reshape(3, 4))


def _groups(tiles: dict[tuple[int, int], list[_Piece]]) -> list[list[_Piece]]:
    """Gather the pieces of each object."""
    links: dict[_Piece, list[_Piece]] = {x: [] for pieces in tiles.values() for x in pieces}
    # Evenly spread tiles can overlap the next but one, and none beyond.
    steps = [step for step in product(range(3), range(-2, 3)) if step > (0, 0)]
    for ((row, column), pieces), (down, across) in product(tiles.items(), steps):
        for first, second in _matches(pieces, tiles.get((row + down, column + across), [])):
            links[first].append(second)
            links[second].append(first)
    groups, seen = [], set()
    for piece in links:
        if piece not in seen:
            groups.append(group := [piece])
            seen.add(piece)
            for member in group:
                fresh = [x for x in dict.fromkeys(links[member]) if x not in seen]
                seen.update(fresh)
                group += fresh
    return groups


def _matches(ours: list[_Piece], theirs: list[_Piece]) -> Iterator[tuple[_Piece, _Piece]]:
    """Yield the pairs from two tiles that are one object."""
    if not (ours and theirs):
        return
    a, b = (np.array([piece.mask.box for piece in pieces]) for pieces in (ours, theirs))
    meet = ((a[:, None, :2] < b[:, 2:]) & (a[:, None, 2:] > b[:, :2])).all(2)
    # For each piece: its rank, its likeliest partner, and whether the two agree or it lies inside.
    best: dict[_Piece, tuple[float, _Piece, bool, bool]] = {}
    for row, column in np.argwhere(meet).tolist():
        pair = ours[row], theirs[column]
        shared = pair[0].mask.shared_area(pair[1].mask)
        areas = [_area_in(piece.mask, other.tile.box) for piece, other in (pair, pair[::-1])]
        iou, alike = shared / max(sum(areas) - shared, 1), pair[0].label == pair[1].label
        agree = iou >= (SAME_IOU if alike else SURE)
        for (piece, other), area in zip((pair, pair[::-1]), areas, strict=True):
            inside = alike and shared > SURE * area and _runs_into(piece, other.tile)
            if (agree or inside) and iou + alike > best.get(piece, (0,))[0]:
                best[piece] = iou + alike, other, agree, inside
    for piece, (_, other, agree, inside) in best.items():
        # Only a cut piece may share its partner, as the two arms of a U do.
        if inside or (agree and best[other][1] is piece):
            yield piece, other


def _area_in(mask: Mask, box: _Box) -> int:
    return int(np.count_nonzero(mask.under(box.tolist())))


def _beyond(box: NDArray, frame: _Box) -> NDArray[np.bool_]:
    """For left, top, right and bottom, whether `box` reaches past `frame`."""
    return np.concatenate([box[:2] < frame[:2], box[2:] > frame[2:]])


def _cuts(piece: _Piece) -> NDArray[np.bool_]:
    return _beyond(np.array(piece.mask.box), piece.tile.clear)


def _runs_into(piece: _Piece, other: _Tile) -> bool:
    """Whether the piece is cut by the edge that its tile has inside `other`, a tile beside it."""
    facing = _beyond(other.box, piece.tile.box)
    return facing.sum() == 1 and bool(_cuts(piece)[facing].any())


def _is_scrap(piece: _Piece) -> bool:
    """Whether it is a cut sliver of something that another tile had a better view of."""
    return bool(_cuts(piece).any()) and not _area_in(piece.mask, piece.tile.core)


def _hull(boxes: list) -> NDArray:
    corners = np.array(boxes)
    return np.concatenate([corners[:, :2].min(0), corners[:, 2:].max(0)])


def _joined(group: list[_Piece]) -> _Piece:
    """The best view of the whole object if there is one, since a union fattens an outline."""
    hull = _hull([piece.mask.box for piece in group])
    whole = [piece for piece in group if not _beyond(hull, piece.tile.clear).any()]
    if whole and len({piece.tile for piece in whole}) == len(whole):
        return max(whole, key=lambda piece: piece.score)
    left, top, right, bottom = hull.tolist()
    main = max(group, key=lambda piece: piece.mask.area)
    mask = Mask(np.zeros((bottom - top, right - left), bool), top, left, main.mask.size)
    for piece in group:
        mask.under(piece.mask.box)[piece.mask.crop] = True
    box = _hull([piece.box for piece in group])
    return _Piece(main.tile, mask, box, main.score, main.label, is_truncated=True)
