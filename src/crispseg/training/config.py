"""A run's settings: one flat set of knobs, from defaults, a TOML file and the caller."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args, get_origin

import msgspec
from msgspec import structs

from crispseg.errors import CrispsegError
from crispseg.options import ARCHITECTURES, AnyOptions
from crispseg.training.schedule import (
    CRISP,
    DEFAULT_MINUTES,
    LENGTHS,
    PAPER,
    PAPER_CONDINST,
    TRANSFORM_SHARE,
    Schedule,
)

DEFAULT_ARCH = "crisp"
Knobs = dict[str, Any]


@dataclass(frozen=True)
class Config:
    options: AnyOptions
    schedule: Schedule

    @classmethod
    def of(cls, asked: Mapping[str, Any], *fallbacks: Mapping[str, Any]) -> Self:
        """Check the `asked` knobs. Others come from `fallbacks`, last first, or from the preset."""
        arch = asked.get("arch", DEFAULT_ARCH)
        if not isinstance(arch, str) or arch not in ARCHITECTURES:
            raise CrispsegError(f"unknown arch {arch!r}; choose from {', '.join(ARCHITECTURES)}")
        kind = ARCHITECTURES[arch]
        for name in asked.keys() - {"arch", *kind.__struct_fields__, *Schedule.__struct_fields__}:
            raise _unknown(name, arch)
        knobs = dict(CRISP) if arch == "crisp" else {}
        if asked.get("preset") == "paper":
            knobs = kind.paper | (PAPER_CONDINST if arch == "condinst" else PAPER)
        if arch == "maskrcnn-crf" or asked.get("style"):
            knobs["transform"] = TRANSFORM_SHARE
        for layer in (*fallbacks, asked):
            knobs |= layer
        if not any(name in knobs for name in LENGTHS):
            knobs["minutes"] = DEFAULT_MINUTES
        config = cls(_convert(knobs, kind), _convert(knobs, Schedule))
        if sum(getattr(config.schedule, name) > 0 for name in LENGTHS) != 1:
            raise CrispsegError("give one of minutes, epochs and steps, above 0")
        if config.schedule.blur + config.schedule.transform > 1:
            raise CrispsegError("blur and transform are shares of the photos, and add up to over 1")
        return config

    def knobs(self) -> Knobs:
        parts = structs.asdict(self.options) | structs.asdict(self.schedule)
        return {"arch": self.options.arch} | parts

    def to_toml(self) -> str:
        """Every knob with its meaning, as a file that `--config` reads."""
        lines = [f'arch = "{self.options.arch}"']
        for part in (self.options, self.schedule):
            lines.append("")
            for field in structs.fields(part):
                value = json.dumps(getattr(part, field.name), ensure_ascii=False)
                setting = f"{field.name} = {value}"
                lines.append(f"{setting:<34}  # {field.type.__metadata__[0].description}")
        return "\n".join(lines) + "\n"


def gather_knobs(file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Knobs:
    """The knobs of a TOML file, overruled by those `given` that are not None."""
    stored = {} if file is None else _spelled(_read_toml(Path(file)))
    return overruled(stored, _spelled(given))


def overruled(knobs: Knobs, given: Knobs) -> Knobs:
    """A length in any unit replaces one in another."""
    replaced = LENGTHS if given.keys() & LENGTHS else ()
    return {name: value for name, value in knobs.items() if name not in replaced} | given


def _spelled(knobs: Mapping[str, Any]) -> Knobs:
    given = {name.replace("-", "_"): value for name, value in knobs.items() if value is not None}
    # `channels` is the pyramid's width, which is at least 8; anything else names image bands.
    if "channels" in given and not re.fullmatch(r"-.*|0|[89]|\d\d+", str(given["channels"])):
        given["image_channels"] = given.pop("channels")
    return {name: str(x) if isinstance(x, Path) else x for name, x in given.items()}


def _read_toml(file: Path) -> Knobs:
    try:
        knobs = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CrispsegError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise CrispsegError(f"{file} is not TOML in UTF-8: {error}") from error
    for table in (name for name, value in knobs.items() if isinstance(value, dict)):
        raise CrispsegError(f"{file} must be flat; remove the line [{table}]")
    return knobs


def _convert(knobs: Knobs, kind: Any) -> Any:
    values = {}
    for field in structs.fields(kind):
        if field.name in knobs:
            value, plain = knobs[field.name], get_args(field.type)[0]
            if get_origin(plain) is tuple and not isinstance(value, list | tuple):
                value = re.findall(r"[^\s,\[\]()]+", str(value))  # As typed on a command line.
            if isinstance(value, str) and plain is float:
                value = re.sub(r"^\.", "0.", value)
            try:
                values[field.name] = msgspec.convert(value, field.type, strict=False)
            except msgspec.ValidationError as error:
                choices = get_args(plain) if get_origin(plain) not in (None, tuple) else ()
                why = f"choose from {', '.join(map(str, choices))}" if choices else str(error)
                raise CrispsegError(
                    f"{field.name} cannot be {knobs[field.name]!r}: {why.replace('`', '')}"
                ) from error
    return kind(**values)


def _unknown(name: str, arch: str) -> CrispsegError:
    owners = [other for other, kind in ARCHITECTURES.items() if name in kind.__struct_fields__]
    if owners:
        return CrispsegError(f"{name} is a setting of {', '.join(owners)}, not of {arch}")
    known = (*ARCHITECTURES[arch].__struct_fields__, *Schedule.__struct_fields__)
    close = difflib.get_close_matches(name, known, 1)
    advice = f"did you mean {close[0]}?" if close else "--show-config lists them all"
    return CrispsegError(f"there is no setting {name!r}; {advice}")
