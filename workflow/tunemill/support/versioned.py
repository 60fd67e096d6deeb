"""Reads a versioned JSON file's fields. It needs no pydantic, which a server need not have."""

import hashlib
import json
from pathlib import Path
from typing import Any

from tunemill.errors import TunemillError


def read_fields(path: Path, kind: str, newest: int, if_damaged: str) -> tuple[dict[str, Any], int]:
    """The fields but for the header, and the file's version."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise TunemillError(f"{path} is missing; run the stage that writes it") from None
    except ValueError:
        raise damaged(path, kind, if_damaged) from None
    if not isinstance(fields, dict) or fields.pop("format", None) != kind:
        raise damaged(path, kind, if_damaged)
    version = fields.pop("version", None)
    if type(version) is not int or version < 1:
        raise damaged(path, kind, if_damaged)
    if version > newest:
        raise TunemillError(
            f"{path} has format version {version} and this tunemill reads up to "
            f"{newest}; upgrade tunemill"
        )
    return fields, version


def damaged(path: Path, kind: str, fix: str) -> TunemillError:
    return TunemillError(f"{path} is not a whole {kind} file; {fix}")


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_empty(value: object) -> bool:
    """For `Field(exclude_if=...)`: a file that does not use a field stays readable without it."""
    return not value
