"""A task's result file: its journal in brief, for people and for scripts."""

from pathlib import Path
from typing import Self

from tunemill.database.history import History, StopReason, TaskInfo
from tunemill.database.journal import journal_path
from tunemill.support.records import Record
from tunemill.targets.target import Target


class TaskResult(Record):
    FORMAT = "tunemill-task-result"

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
        verdict = history.best_search()
        winner = verdict.winner if verdict else None
        return cls(
            task=history.task,
            trials=len(history.trials),
            failed_trials=sum(trial.status != "ok" for trial in history.trials.values()),
            seconds=history.seconds(),
            stop=history.searches[-1].stop if history.searches else None,
            variant=winner.variant if winner else None,
            knobs=winner.knobs if winner else None,
            latency_us=verdict.latency_us if verdict else None,
            default_us=verdict.default_us if verdict else None,
            failure=verdict.failure if verdict else None,
        )


def result_path(folder: Path, target: Target, task_id: str) -> Path:
    return journal_path(folder, target, task_id).with_suffix(".json")
