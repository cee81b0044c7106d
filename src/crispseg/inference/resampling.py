"""Bilinear reading along one axis. Each convention says where output j reads its input."""

import cv2
import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.floating]


def half(inputs: int, outputs: int) -> Positions:
    """Both grids cover the same range, with centres at +0.5."""
    return (np.arange(outputs) + 0.5) * inputs / outputs - 0.5


def aligned(inputs: int, factor: int) -> Positions:
    """Input i falls exactly on output `factor`·i + ⌊`factor`/2⌋."""
    return (np.arange(inputs * factor) - factor // 2) / factor


def neighbours(positions: Positions, count: int) -> tuple[NDArray, NDArray, NDArray[np.float32]]:
    """The cells on both sides of each position, clamped to `count`, and the second's share."""
    positions = positions.clip(0, count - 1)
    first = positions.astype(np.intp)
    return first, np.minimum(first + 1, count - 1), (positions - first).astype(np.float32)


def read_rows(rows: NDArray[np.float32], positions: Positions) -> NDArray[np.float32]:
    """Interpolate the rows of a matrix. Those of the identity give the resize as a matrix."""
    first, second, share = neighbours(positions, len(rows))
    return rows[first] * (1 - share[:, None]) + rows[second] * share[:, None]


def read_grid(plane: NDArray, rows: Positions, columns: Positions) -> NDArray:
    """Interpolate an (H, W) plane at evenly spaced positions on each axis."""
    down, across = (axis[1] - axis[0] if len(axis) > 1 else 0 for axis in (rows, columns))
    matrix = np.array([[across, 0, columns[0]], [0, down, rows[0]]], np.float64)
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (len(columns), len(rows))
    return cv2.warpAffine(plane, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def identity(count: int) -> NDArray[np.float32]:
    return np.eye(count, dtype=np.float32)
