"""A checksum inside a safetensors file. The format has none, so damaged weights would load."""

import json
import zlib
from pathlib import Path

_KEY = "crc32"


def _parts(content: bytes) -> tuple[bytes, memoryview]:
    """The JSON header, which follows its own length, and the tensors."""
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], memoryview(content)[end:]


def sealed(content: bytes) -> bytes:
    """Return the file with its tensors' checksum in its metadata, so both are replaced at once."""
    text, tensors = _parts(content)
    header = json.loads(text)
    header.setdefault("__metadata__", {})[_KEY] = str(zlib.crc32(tensors))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Tensors are mapped from the file, so they stay aligned.
    return b"".join((len(text).to_bytes(8, "little"), text, tensors))


def seal_is_broken(file: Path) -> bool:
    """Whether the file has a checksum that is wrong. Other damage is left to its loader."""
    try:
        text, tensors = _parts(file.read_bytes())
        return json.loads(text)["__metadata__"][_KEY] != str(zlib.crc32(tensors))
    except OSError, ValueError, LookupError, TypeError:
        return False
