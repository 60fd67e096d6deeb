"""What the report is made from. The pipeline gathers it, so the report knows no folder layout."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from tunemill.errors import Status


@dataclass(frozen=True)
class Failure:
    """The stage at which a model stopped."""

    stage: str
    status: Status
    reason: str
    log: Path | None = None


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
    benchmark_log: Path | None = None
    bundle: Path | None = None
    tasks: tuple[str, ...] = ()
    """The ids of the model's tasks."""
    expected_to_fail: bool = False


@dataclass(frozen=True)
class Trial:
    """One measured candidate."""

    task: str
    target: str
    status: str
    latency_us: float | None
    measured_at: datetime
    seconds: float
    """What it cost to build and time."""


@dataclass(frozen=True)
class ReportInputs:
    results: Path
    config: dict[str, Any]
    """The resolved config, as plain data."""
    subjects: list[Subject]
    trials: Iterable[Trial] = ()
    exhausted: frozenset[tuple[str, str]] = frozenset()
    """The (target, task) pairs that have no candidate left to try."""
    uses_database: bool = True
    """False if the bundles have default schedules. Trials then do not count as their cost."""
    notes: list[str] = field(default_factory=list)
    """Things that a reader should know, such as a database tuned on another processor."""
