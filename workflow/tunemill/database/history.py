"""What is known of one task on one kind of machine: its trials and its finished searches."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import AwareDatetime, Field

from tunemill.config.tuning import TuningConfig
from tunemill.kernels.tasks import Alternative, Task
from tunemill.support.records import Record, Value, digest, is_empty
from tunemill.targets.target import Target

TrialStatus = Literal["ok", "fail_build", "fail_run", "wrong", "crash", "timeout"]
StopReason = Literal[
    "exhausted",
    "strategy",
    "near_peak",
    "least_gain",
    "trials_per_task",
    "trials",
    "minutes",
    "failed",
]

KnobValues = dict[str, tuple[str, ...]]
"""The values of each knob, spelled as in `Trial.knobs`."""
SearchSpace = dict[str, KnobValues]
"""By variant."""


def setup_key(target: Target) -> str:
    """Timings are compared only under one key: the same target, processor, threads and TVM."""
    threads = target.cpu.threads if target.cpu else None
    facts = [target.tvm, target.processor, threads, target.tvm_version]
    return digest(json.dumps(facts, sort_keys=True).encode())[:12]


class TaskInfo(Value):
    """A task without its kernel: enough to list it, and to find similar ones."""

    id: str
    name: str
    family: str
    flops: int
    bytes: int

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls.model_validate(task, from_attributes=True)


class Limits(Value):
    trials: int
    trials_per_task: int
    minutes: float | None
    least_gain: float = Field(default=0, exclude_if=is_empty)

    @classmethod
    def of(cls, settings: TuningConfig) -> Self:
        return cls.model_validate(settings, from_attributes=True)

    def covers(self, other: "Limits") -> bool:
        return (
            self.trials >= other.trials
            and self.trials_per_task >= other.trials_per_task
            and (self.minutes or math.inf) >= (other.minutes or math.inf)
            and self.least_gain <= other.least_gain
        )


class Trial(Value):
    """One candidate, measured once."""

    id: str
    """For an `ok` trial, the digest of its MetaSchedule record."""
    variant: str
    workload: str
    """The digest of the variant's MetaSchedule workload."""
    knobs: dict[str, str]
    """The decisions by name and value. Empty in TVM's own spaces."""
    code: str
    """The structural hash of the scheduled kernel, so that equal kernels are timed once. It can be
    compared only between trials of one `workload`."""
    status: TrialStatus
    error: str | None = None
    latency_us: float | None = None
    steady_us: float | None = None
    """The latency corrected for the machine's drift. The search ranks by this."""
    seconds: float
    """The wall time that the trial cost, with its share of start-up."""
    measured_at: AwareDatetime
    pruned: bool = False
    """Whether the user removed its record from the database."""


class FinishedSearch(Value):
    """How one search of a task ended. Files call it a verdict."""

    limits: Limits
    space: SearchSpace = Field(default_factory=dict, exclude_if=is_empty)
    """What the search could choose from. Empty if it failed, and in format version 1."""
    stop: StopReason
    winner: Trial | None = None
    finalists: dict[str, float] = Field(default_factory=dict)
    """The latency of each trial, in microseconds, when the best were timed again in rotation."""
    rejected: tuple[str, ...] = ()
    """The finalists that failed their second check. None of them ever wins."""
    default_us: float | None = None
    """The default schedule's latency in that rotation."""
    alternatives: dict[str, float] = Field(default_factory=dict, exclude_if=is_empty)
    """By key, for those that involve the task: their time as a multiple of the default calls'."""
    failure: str | None = None
    seconds: float
    finished_at: AwareDatetime

    @property
    def latency_us(self) -> float | None:
        return self.finalists[self.winner.id] if self.winner else None


@dataclass
class History:
    task: TaskInfo
    trials: dict[str, Trial] = field(default_factory=dict)
    searches: list[FinishedSearch] = field(default_factory=list)

    def ordered_trials(self) -> list[Trial]:
        return sorted(self.trials.values(), key=lambda trial: (trial.measured_at, trial.id))

    def live_trials(self) -> list[Trial]:
        """The trials that count against the limits: all but the failures of a failed search."""
        failures = [search.finished_at for search in self.searches if search.failure]
        trials = self.ordered_trials()
        if not failures:
            return trials
        return [each for each in trials if each.status == "ok" or each.measured_at > max(failures)]

    def add_searches(self, searches: Iterable[FinishedSearch]) -> None:
        distinct = {each.model_dump_json(): each for each in [*self.searches, *searches]}
        order = sorted(distinct, key=lambda text: (distinct[text].finished_at, text))
        self.searches = [distinct[text] for text in order]

    def winner_ids(self) -> set[str]:
        """The trials that any search has confirmed as its winner."""
        return {search.winner.id for search in self.searches if search.winner}

    def seconds(self) -> float:
        """The wall time that tuning this task has cost."""
        trials = sum(trial.seconds for trial in self.trials.values())
        return trials + sum(search.seconds for search in self.searches)

    def charged_seconds(self) -> float:
        """The part of that time which counts against `minutes`."""
        trials = sum(trial.seconds for trial in self.live_trials())
        return trials + sum(search.seconds for search in self.searches if not search.failure)

    def best_search(self) -> FinishedSearch | None:
        """The search with the fastest winner, among the winners that no later search retimed."""
        rejected = self.rejected()
        current = [
            search
            for index, search in enumerate(self.searches)
            if search.winner
            and search.winner.id not in rejected
            and not any(search.winner.id in each.finalists for each in self.searches[index + 1 :])
        ]
        if current:
            return min(current, key=lambda search: search.latency_us or math.inf)
        return self.searches[-1] if self.searches else None

    def winner(self) -> Trial | None:
        search = self.best_search()
        return search.winner if search else None

    def confirmed_finalists(self) -> dict[str, float]:
        """The best search's finalists, if no trial has worked since the last winner was picked."""
        picked = [search.finished_at for search in self.searches if search.winner]
        working = [trial.measured_at for trial in self.trials.values() if trial.status == "ok"]
        best = self.best_search()
        return best.finalists if best and picked and max(picked) > max(working) else {}

    def rejected(self) -> set[str]:
        return {trial for search in self.searches for trial in search.rejected}

    def is_exhausted(self) -> bool:
        """Whether the space of the latest search has been searched to its end."""
        ends = (search for search in self.searches if search.stop == "exhausted")
        return any(search.space == self.searches[-1].space for search in ends)


def time_ratio(alternative: Alternative, histories: Iterable[History | None]) -> float | None:
    """The latest measurement of an alternative, from the histories of its tasks."""
    searches = (search for each in histories if each for search in each.searches)
    timed = [search for search in searches if alternative.key in search.alternatives]
    latest = max(timed, key=lambda search: search.finished_at, default=None)
    return latest.alternatives[alternative.key] if latest else None


class TaskResult(Record):
    """A history in brief, for people and for scripts. It lies beside the journal."""

    FORMAT = "tunemill-task-result"
    VERSION = 3

    task: TaskInfo
    trials: int
    failed_trials: int
    seconds: float
    stop: StopReason | None
    """Why the last search ended, or None if it was interrupted."""
    variant: str | None
    knobs: dict[str, str] | None
    latency_us: float | None
    default_us: float | None
    failure: str | None

    @classmethod
    def of(cls, history: History) -> Self:
        best = history.best_search()
        winner = history.winner()
        return cls(
            task=history.task,
            trials=len(history.trials),
            failed_trials=sum(trial.status != "ok" for trial in history.trials.values()),
            seconds=history.seconds(),
            stop=history.searches[-1].stop if history.searches else None,
            variant=winner.variant if winner else None,
            knobs=winner.knobs if winner else None,
            latency_us=best.latency_us if best else None,
            default_us=best.default_us if best else None,
            failure=best.failure if best else None,
        )
