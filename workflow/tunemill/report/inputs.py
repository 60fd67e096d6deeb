"""What the report is made from. The pipeline gathers it, so the report knows no folder layout."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunemill.config.sweep import Point
from tunemill.database.history import History
from tunemill.kernels.tasks import Alternative
from tunemill.outcome import Failure

Histories = dict[tuple[str, str], History]
"""By target and task."""


@dataclass(frozen=True)
class Subject:
    """One model, built for one target and run on one machine."""

    model: str
    target: str
    machine: str
    threads: int | None = None
    failure: Failure | None = None
    benchmark: Path | None = None
    """The benchmark stage's folder. A subject has this, a failure, or both."""
    benchmark_log: str = ""
    """Relative to the results folder, as a failure's log is."""
    bundle: Path | None = None
    tasks: tuple[str, ...] = ()
    """The ids of the model's tasks, and of its alternatives'."""
    alternatives: tuple[Alternative, ...] = ()
    expected_to_fail: bool = False
    is_own: bool = True
    """False for what another machine measured."""
    point: Point = Point()  # noqa: RUF009
    """Its values in the model's sweep. `model` is the name that all points share."""
    swept_target: str | None = None
    """If the target is one of a list of `threads`, the name that they share."""

    @property
    def is_swept(self) -> bool:
        return bool(self.point.label or self.swept_target)


@dataclass(frozen=True)
class ReportInputs:
    results: Path
    config: dict[str, Any]
    """The resolved config, as plain data."""
    subjects: list[Subject]
    histories: Histories
    uses_database: bool = True
    """False if the bundles have default schedules. Trials then do not count as their cost."""
    notes: list[str] = field(default_factory=list)
    """Things that a reader should know, such as a database tuned on another processor."""
    config_warnings: list[str] = field(default_factory=list)
    """They come before all notes, as the terminal shows only the first few."""
