"""Warm start: the knobs that won in similar tasks, on this machine or any other."""

import math
from collections.abc import Iterable

from tunemill.database.history import History, TaskInfo, Trial
from tunemill.kernels.tasks import Task


class WarmStart:
    def __init__(self, histories: Iterable[History]) -> None:
        self._best: dict[tuple[str, str], tuple[TaskInfo, Trial]] = {}
        for history in histories:
            if winner := history.winner():
                self.add(history.task, winner)

    def add(self, task: TaskInfo, trial: Trial) -> None:
        """Note the best trial of a task's variant, in place of any earlier one."""
        self._best[task.id, trial.variant] = task, trial

    def hints(self, task: Task, variant: str) -> list[dict[str, str]]:
        """The knobs of the same family's best trials, the most similar first."""

        def distance(known: tuple[TaskInfo, Trial]) -> float:
            other, trial = known
            flops = abs(math.log2((other.flops + 1) / (task.flops + 1)))
            size = abs(math.log2((other.bytes + 1) / (task.bytes + 1)))
            return flops + size + 2 * (trial.variant != variant)

        similar = [each for each in self._best.values() if each[0].family == task.family]
        return [trial.knobs for _, trial in sorted(similar, key=distance)]
