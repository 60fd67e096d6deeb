"""The search space of one variant of a task: all that a strategy needs to know about it."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Trace

from tunemill.backends import spaces
from tunemill.database import payloads
from tunemill.database.history import History, TaskInfo, Trial
from tunemill.kernels.tasks import Task
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

Choice = dict[str, Any]
"""A value for each knob."""
Proposal = Any
"""A `Choice`. The spaces of TVM's own rules have no knobs, and there it is a trace's JSON."""


class WarmStart:
    """The knobs that won in similar tasks, on this machine or any other."""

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


class Space:
    def __init__(
        self, task: Task, variant: str, target: Target, seed: int, warm_start: WarmStart
    ) -> None:
        self.task = task
        self.variant = variant
        self.target = target
        self.seed = seed
        self.workload = ms.database.Workload(spaces.workload(task, variant, target))
        self._warm_start = warm_start
        self._design_space = None
        if task.has_design_space:
            self._design_space = spaces.design_space(task, variant, target)
        self.knobs = dict(self._design_space.knobs) if self._design_space else {}
        self.default: Choice = self.parse({})
        self.has_choices = not task.has_design_space or math.prod(map(len, self.knobs.values())) > 1

    def hints(self) -> list[Choice]:
        """The choices that did best in similar tasks, the most similar first."""
        return [self.parse(knobs) for knobs in self._warm_start.hints(self.task, self.variant)]

    def format(self, proposal: Proposal) -> dict[str, str]:
        """The knobs as a trial stores them: as text, which means the same in every space."""
        return {name: str(proposal[name]) for name in self.knobs}

    def parse(self, texts: Mapping[str, str]) -> Choice:
        """The reverse of `format`. A knob that does not have the given value takes its default."""
        return {
            name: next((value for value in values if str(value) == texts.get(name)), values[0])
            for name, values in self.knobs.items()
        }

    def choice_at(self, indices: Sequence[int]) -> Choice:
        pairs = zip(self.knobs.items(), indices, strict=True)
        return {name: values[index] for (name, values), index in pairs}

    def indices(self, choice: Choice) -> tuple[int, ...]:
        return tuple(values.index(choice[name]) for name, values in self.knobs.items())

    def apply(self, schedule: Schedule, proposal: Proposal) -> None:
        if self._design_space is None:
            Trace.apply_json_to_schedule(proposal, schedule)
        else:
            decisions = dict(zip(self.knobs, self.indices(proposal), strict=True))
            self._design_space.apply(schedule, decisions)

    def schedule(self, proposal: Proposal) -> Schedule:
        schedule = Schedule(self.workload.mod)
        self.apply(schedule, proposal)
        return schedule

    def record(self, schedule: Schedule, samples_us: Sequence[float]) -> ms.database.TuningRecord:
        seconds = [sample / 1e6 for sample in samples_us]
        arguments = ms.arg_info.ArgInfo.from_entry_func(schedule.mod)
        target = tvm_target(self.target)
        return ms.database.TuningRecord(schedule.trace, self.workload, seconds, target, arguments)

    def trace_json(self, schedule: Schedule) -> Any:
        """The schedule's trace, exactly as compile will read it from the database."""
        return json.loads(payloads.encode(self.record(schedule, [1.0]).as_json()))[0]
