"""How a job ended. It is the job's declared output, so that a model's failure stops no other."""

from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from tunemill.errors import Status
from tunemill.support.records import Record, Value


class Failure(Value):
    """Later stages of the model pass it on unchanged."""

    stage: str
    status: Status
    reason: str
    log: str
    """Relative to the results folder."""


class Outcome(Record):
    FORMAT = "tunemill-outcome"

    key: str
    """A digest of the settings that the job ran under."""
    failure: Failure | None = None
    files: dict[str, int] = Field(default_factory=dict)
    """The size of each file that the job left, by its path in the results folder."""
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
        return all(_size(results / name) == size for name, size in self.files.items())


def list_files(results: Path, *artifacts: Path) -> dict[str, int]:
    """What `Outcome.files` holds for these files and folders. Hidden files are scratch."""
    files = [path for artifact in artifacts for path in [artifact, *sorted(artifact.rglob("*"))]]
    return {
        str(path.relative_to(results)): path.stat().st_size
        for path in files
        if path.is_file() and not path.name.startswith(".")
    }


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
