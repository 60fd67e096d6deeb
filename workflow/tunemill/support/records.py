"""Typed, versioned JSON files: the form in which data crosses a stage."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from tunemill.errors import TunemillError

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record's JSON fields into those of the next version."""


class Value(BaseModel):
    """An immutable part of a record."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


def is_empty(value: object) -> bool:
    """For `Field(exclude_if=...)`: a file that does not use a field stays readable without it."""
    return not value


class Record(Value):
    """A whole file. Raise `VERSION` when its fields or their meaning change."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1
    UPGRADES: ClassVar[Mapping[int, Upgrade]] = {}
    """By the version that each starts from. A version that only gained fields with defaults needs
    none. A record inside another has no version of its own, so the outer one upgrades it."""
    IF_DAMAGED: ClassVar[str] = "delete it and run again"

    def write(self, path: Path) -> None:
        fields = json.loads(self.model_dump_json())
        header = {"format": self.FORMAT, "version": self.VERSION}
        write_atomically(path, json.dumps(header | fields, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        damaged = f"{path} is not a whole {cls.FORMAT} file; {cls.IF_DAMAGED}"
        try:
            fields = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise TunemillError(f"{path} is missing; run the stage that writes it") from None
        except ValueError:
            raise TunemillError(damaged) from None
        if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
            raise TunemillError(damaged)
        version = fields.pop("version", None)
        if type(version) is not int or version < 1:
            raise TunemillError(damaged)
        if version > cls.VERSION:
            raise TunemillError(
                f"{path} has format version {version} and this tunemill reads up to "
                f"{cls.VERSION}; upgrade tunemill"
            )
        try:
            for older in range(version, cls.VERSION):
                if older in cls.UPGRADES:
                    fields = cls.UPGRADES[older](fields)
            return cls.model_validate(fields)
        except (ValueError, LookupError, TypeError, AttributeError):
            # An upgrade meets the fields before they are validated.
            raise TunemillError(damaged) from None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one, whenever this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
