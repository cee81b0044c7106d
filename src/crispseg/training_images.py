"""The record of the images that a model was trained on. It holds hashes, never pixels or names."""

from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

SIGNATURE_DTYPE = np.dtype(
    [
        ("digest", "<u8"),  # The first 8 bytes of the image file's SHA-256.
        ("perceptual_hash", "<u8", 4),  # All zero if it was not computed.
        ("object_count", "<u4"),
        ("mean_box", "<f2", 4),  # The annotations' mean xyxy box, normalized to [0, 1].
    ]
)
_ID_DTYPE = np.dtype("<u4")


class TrainingImages(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Packed arrays, which JSON stores as base64."""

    signatures: bytes = b""
    """One `SIGNATURE_DTYPE` row per image."""
    coco_ids: bytes = b""
    """Sorted little-endian uint32 ids of COCO images."""
    is_complete: bool = True
    """False if a format 1 model, which has no signatures, contributed weights."""
    coco_id_bitmap: bytes = b""
    """A bit for each COCO id from 0, in place of `coco_ids` where that is shorter."""

    def __post_init__(self) -> None:
        if len(self.signatures) % SIGNATURE_DTYPE.itemsize or len(self.coco_ids) % 4:
            raise ValueError("training_images is truncated")

    @classmethod
    def from_coco_ids(cls, ids: Iterable[int]) -> Self:
        unique_ids = np.array(sorted(set(ids)), _ID_DTYPE)
        if unique_ids.nbytes <= unique_ids.max(initial=0) // 8:
            return cls(coco_ids=unique_ids.tobytes())
        return cls(coco_id_bitmap=np.packbits(np.bincount(unique_ids)).tobytes())

    def get_signatures(self) -> NDArray[np.void]:
        return np.frombuffer(self.signatures, SIGNATURE_DTYPE)

    def get_coco_ids(self) -> set[int]:
        bits = np.unpackbits(np.frombuffer(self.coco_id_bitmap, np.uint8))
        return {*np.frombuffer(self.coco_ids, _ID_DTYPE).tolist(), *np.flatnonzero(bits).tolist()}

    def __or__(self, other: TrainingImages) -> TrainingImages:
        rows = np.concatenate([self.get_signatures(), other.get_signatures()])
        return msgspec.structs.replace(
            self.from_coco_ids(self.get_coco_ids() | other.get_coco_ids()),
            signatures=b"".join(sorted({row.tobytes() for row in rows})),
            is_complete=self.is_complete and other.is_complete,
        )

    def __repr__(self) -> str:
        signature_count, id_count = len(self.get_signatures()), len(self.get_coco_ids())
        return f"<TrainingImages: {signature_count:,} signatures, {id_count:,} COCO ids>"
