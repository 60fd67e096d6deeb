"""How a job ended. A model's failure is an outcome too, so that it stops no other model."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field

from tunemill.errors import Status
from tunemill.support.records import Record, Value, checksum


class Failure(Value):
    """Later stages of the model pass it on unchanged."""

    stage: str
    status: Status
    reason: str
    log: str
    """Relative to the results folder."""


class FileState(Value):
    size: int
    sha256: str | None = None
    changed_ns: int | None = None
    """The kernel's time of the last change. While it stands, the file need not be read again."""

    @classmethod
    def of(cls, file: Path) -> Self:
        status = file.stat()
        return cls(size=status.st_size, sha256=checksum(file), changed_ns=status.st_ctime_ns)

    def matches(self, file: Path) -> bool:
        if not file.is_file() or (status := file.stat()).st_size != self.size:
            return False
        return status.st_ctime_ns == self.changed_ns or self.sha256 in (None, checksum(file))


def _sizes_to_states(old: dict[str, Any]) -> dict[str, Any]:
    return old | {"files": {name: {"size": size} for name, size in old["files"].items()}}


class Outcome(Record):
    FORMAT = "tunemill-outcome"
    VERSION = 2
    UPGRADES: ClassVar = {1: _sizes_to_states}

    key: str
    """A digest of the settings that the job ran under."""
    failure: Failure | None = None
    files: dict[str, FileState] = Field(default_factory=dict)
    """Each file that the job left, by its path in the results folder."""
    limits: str = ""
    """The time and memory it was allowed. Under other limits, a failure is tried again."""
    peers: dict[str, str | None] = Field(default_factory=dict)
    """A benchmark's peers' versions. They are no part of `key`, which other machines check."""
    records: str = ""
    """A digest of the tuning records in the bundle that a benchmark timed."""
    seconds: float = 0
    peak_memory_mb: int = 0
    finished_at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    def is_intact(self, results: Path) -> bool:
        return all(state.matches(results / name) for name, state in self.files.items())


def list_files(results: Path, *artifacts: Path) -> dict[str, FileState]:
    """What `Outcome.files` holds for these files and folders. Hidden files are scratch."""
    files = [path for artifact in artifacts for path in [artifact, *sorted(artifact.rglob("*"))]]
    return {
        str(path.relative_to(results)): FileState.of(path)
        for path in files
        if path.is_file() and not path.name.startswith(".")
    }


def is_made(folder: Path) -> bool:
    """A model that failed leaves its folders empty."""
    return any(folder.glob("[!.]*"))
