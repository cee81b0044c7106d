"""Label files as bytes, text and JSON, with errors that a user can act on."""

import codecs
import math
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from crispseg.errors import CrispsegError

NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"
TOO_DEEP = "nested too deeply to be a label file"
MAX_FILE_BYTES = 4 * 2**30
MAX_XML_BYTES = 2**30
"""A parsed XML tree takes about ten times the file's size."""


def read_bytes(path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's bytes, less any UTF-8 byte-order mark."""
    try:
        if path.stat().st_size > max_bytes:
            raise CrispsegError(f"the file is over the limit of {max_bytes // 2**30} GiB; split it")
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise CrispsegError(f"cannot be read: {error.strerror}") from error


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        # Expat fetches no external entity and stops runaway expansion of internal ones.
        return ElementTree.fromstring(read_bytes(path, MAX_XML_BYTES).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise CrispsegError(f"not valid XML ({error}); correct it or export it again") from error


def read_xml_root_tag(path: Path) -> str | None:
    """Return the name of the root element from the start of the file, which may be damaged."""
    with suppress(OSError), path.open("rb") as stream:
        # Without its zero bytes, UTF-16 markup reads as ASCII.
        start = stream.read(2**16).replace(b"\0", b"")
        if match := re.search(rb"<([A-Za-z_][\w.-]*)", re.sub(rb"(?s)<!--.*?(-->|$)", b"", start)):
            return match[1].decode()
    return None


def parse_number(text: str | None, name: str) -> float:
    """Return `text` as a finite number. `name` identifies the value in the error."""
    text = (text or "").strip()
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise CrispsegError(f"{name} must be a number, not {text[:40]!r}; correct it")


def head(path: Path) -> bytes:
    """Return enough of a file to recognise it by; nothing if it cannot be read."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(1000)
    return b""


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode()
    except UnicodeDecodeError as error:
        raise CrispsegError(NOT_UTF8) from error


def read_lines(path: Path) -> list[str]:
    """Return the lines that are not blank, stripped."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def decode_json(data: bytes | msgspec.Raw, schema: Any) -> Any:
    """Parse and validate in one pass. Numbers written as "640" or 640.0 are accepted."""
    try:
        return _decoder(schema).decode(data)
    except msgspec.ValidationError as error:
        raise CrispsegError(f"{error}; correct that value") from error
    except msgspec.DecodeError as error:
        raise CrispsegError(_malformed(bytes(data), str(error))) from error
    except UnicodeDecodeError as error:
        raise CrispsegError(NOT_UTF8) from error
    except RecursionError as error:
        raise CrispsegError(TOO_DEEP) from error


@cache
def _decoder(schema: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(schema, strict=False)


def _malformed(data: bytes, reason: str) -> str:
    if not data.strip():
        return "the file is empty; export it again or remove it"
    if offset := re.search(r" \(byte (\d+)\)$", reason):
        line = data.count(b"\n", 0, int(offset[1])) + 1
        reason = f"{reason[: offset.start()]} on line {line}"
    reason = reason.removeprefix("JSON is malformed: ")
    return f"not valid UTF-8 JSON ({reason}); correct it or export it again"
