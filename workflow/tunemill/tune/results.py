"""A task's result file: its journal in brief, for people and for scripts."""

from typing import Self

from tunemill.database.history import History, StopReason, TaskInfo
from tunemill.database.journal import Journal
from tunemill.support.records import Record


class TaskResult(Record):
    FORMAT = "tunemill-task-result"
    VERSION = 2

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


def write_result(journal: Journal) -> None:
    TaskResult.of(journal.history).write(journal.result_path)
