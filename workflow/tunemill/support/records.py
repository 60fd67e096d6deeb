"""Typed, versioned JSON files: the form in which data crosses a stage."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from tunemill.support.versioned import checksum as checksum
from tunemill.support.versioned import damaged, read_fields
from tunemill.support.versioned import is_empty as is_empty

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Turns a record's JSON fields into those of the next version."""


class Value(BaseModel):
    """An immutable part of a record."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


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
        return cls.from_fields(*read_fields(path, cls.FORMAT, cls.VERSION, cls.IF_DAMAGED), path)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], version: int, path: Path) -> Self:
        try:
            for older in range(version, cls.VERSION):
                if older in cls.UPGRADES:
                    fields = cls.UPGRADES[older](fields)
            return cls.model_validate(fields)
        except (ValueError, LookupError, TypeError, AttributeError):
            # An upgrade meets the fields before they are validated.
            raise damaged(path, cls.FORMAT, cls.IF_DAMAGED) from None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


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
