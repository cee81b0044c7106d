"""Label arrays in `.npy` files, including Cellpose's `_seg.npy`, read without running a pickle."""

import math
import pickle
import pickletools
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from crispseg.datasets.parsing import read_bytes
from crispseg.errors import CrispsegError

_MEMO_OPCODES = ("PUT", "BINPUT", "LONG_BINPUT")
_DECODE_ERRORS = (
    *(pickle.UnpicklingError, TokenError, SyntaxError, EOFError, OverflowError, RecursionError),
    *(ValueError, TypeError, LookupError, AttributeError),
)


class _PickledCall:
    """Records a call that a pickle asks for, in place of making it."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A new class each time, since a pickle can set attributes on what it is given.
        return type("PickledCall", (_PickledCall,), {})


def read_numpy_array(file: Path) -> NDArray[Any]:
    """Return a 2D or 3D array of numbers: the file's own, or the `masks` entry of its dict."""
    data = read_bytes(file)
    stream = BytesIO(data)
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = (
            npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(stream)
        payload = data[stream.tell() :]
        if dtype.hasobject:
            shape, is_fortran_order, dtype, payload = _unpickle_masks(payload)
        if dtype.kind not in "buif" or len(shape) not in (2, 3) or min(shape) < 1:
            raise CrispsegError(f"expected a 2D or 3D array of numbers, not {dtype} of {shape}")
        values = np.frombuffer(payload, dtype, math.prod(shape))
        return values.reshape(shape, order="F" if is_fortran_order else "C")
    except _DECODE_ERRORS as error:
        message = "not a NumPy array or a Cellpose file with `masks`; save the masks as PNG"
        raise CrispsegError(message) from error


def _unpickle_masks(payload: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], bytes]:
    # The unpickler allocates whatever length or memo index is declared; genops checks lengths.
    for opcode, argument, _ in pickletools.genops(payload):
        if opcode.name in _MEMO_OPCODES and int(argument or 0) > len(payload):
            raise pickle.UnpicklingError("memo index out of range")
    # An array's state is (version, shape, dtype, is_fortran_order, data).
    [entries] = _InertUnpickler(BytesIO(payload)).load().state[-1]
    _, shape, dtype, is_fortran_order, data = entries["masks"].state
    byte_order, type_code = dtype.state[1], dtype.args[0]
    if not all(isinstance(length, int) for length in shape):
        raise TypeError("shape must be integers")
    return shape, is_fortran_order, np.dtype("".join((byte_order, type_code))), data
