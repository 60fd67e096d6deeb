"""One of our design spaces, as MetaSchedule's strategies see it.

Our schedules branch in Python on their knobs, so a trace replayed with other decisions would not
change. For TVM's strategies, which search by doing just that, the design space is the sampling
alone, and a postprocessor then applies the schedule that the samples choose.
"""

import random
from collections.abc import Mapping
from typing import Any

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Trace

from tunemill.tune.surrogate import Point

_PREFIX = "tunemill.knob."
_MOST_REFUSALS = 32


class ScheduleError(Exception):
    """A point of a design space whose schedule TVM refused."""

    def __init__(self, knobs: dict[str, str], cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.knobs = knobs


class KnobSpace:
    def __init__(self, design_space: Any, workload: tvm.IRModule) -> None:
        self._design_space = design_space
        self._workload = workload
        self.knobs: dict[str, tuple[Any, ...]] = dict(design_space.knobs)
        self.default: Point = (0,) * len(self.knobs)

    def values(self, point: Point) -> dict[str, str]:
        """A point by name and value, which still means the same in another task's space."""
        return {name: str(self.knobs[name][index]) for name, index in self._named(point).items()}

    def nearest_point(self, values: Mapping[str, str]) -> Point:
        """The point with these values, and the default of any knob that lacks the value."""
        point = []
        for name, choices in self.knobs.items():
            texts = [str(choice) for choice in choices]
            point.append(texts.index(values[name]) if values.get(name) in texts else 0)
        return tuple(point)

    def holds(self, values: Mapping[str, str]) -> bool:
        """Whether each knob that is still in the space still has its value."""
        nearest = self.values(self.nearest_point(values))
        return all(values.get(name, value) == value for name, value in nearest.items())

    def point_of(self, trace: Trace) -> Point:
        """A trace starts by sampling each knob, in order."""
        _, decisions = trace.as_json()
        return tuple(int(decision) for _, decision in decisions[: len(self.knobs)])

    def candidate(self, point: Point) -> ms.MeasureCandidate:
        schedule = Schedule(self._workload)
        self.apply(schedule, point)
        return ms.MeasureCandidate(schedule, ms.arg_info.ArgInfo.from_entry_func(schedule.mod))

    def apply(self, schedule: Schedule, point: Point) -> None:
        try:
            self._design_space.apply(schedule, self._named(point))
        except Exception as error:  # it becomes a failed trial, with its message
            raise ScheduleError(self.values(point), error) from error

    def sample(self, schedule: Schedule, point: Point | None = None) -> None:
        """Draw the knobs, and note them on a block: TVM drops samples that nothing uses."""
        samples = {}
        for position, (name, choices) in enumerate(self.knobs.items()):
            chances = [1 / len(choices)] * len(choices)
            decision = point[position] if point else None
            samples[name] = schedule.sample_categorical(
                list(range(len(choices))), chances, decision
            )
        block = _noted_block(schedule)
        for name, sample in samples.items():
            schedule.annotate(block, _PREFIX + name, sample)

    def sampling_trace(self, point: Point) -> Trace:
        schedule = Schedule(self._workload)
        self.sample(schedule, point)
        return schedule.trace

    def generator(self, seed: int) -> ms.SpaceGenerator:
        return ms.space_generator.ScheduleFn(
            self.sample,
            sch_rules=[],
            postprocs=[_ApplySampled(self)],
            mutator_probs={_TurnOneKnob(self, seed): 1.0},
        )

    def _named(self, point: Point) -> dict[str, int]:
        return dict(zip(self.knobs, point, strict=True))


def _noted_block(schedule: Schedule) -> Any:
    """Not the root: once that is annotated, TVM 0.27 edits the shared workload in place."""
    return schedule.get_child_blocks(schedule.get_sblock("root"))[0]


@derived_object
class _ApplySampled(ms.postproc.PyPostproc):
    def __init__(self, space: KnobSpace) -> None:
        self._space = space
        self._refusals = 0

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """The space already holds the workload."""

    def apply(self, schedule: Schedule) -> bool:
        block = _noted_block(schedule)
        notes = [key for key in schedule.get(block).annotations if key.startswith(_PREFIX)]
        if not notes:  # a whole schedule, which another strategy made
            return True
        for key in notes:
            schedule.unannotate(block, key)
        try:
            self._space.apply(schedule, self._space.point_of(schedule.trace))
        except ScheduleError:
            self._refusals += 1
            if self._refusals > _MOST_REFUSALS:  # `replay-func` would draw again for ever
                raise
            return False
        self._refusals = 0
        return True

    def clone(self) -> Any:
        return _ApplySampled(self._space)


@derived_object
class _TurnOneKnob(ms.mutator.PyMutator):
    def __init__(self, space: KnobSpace, seed: int) -> None:
        self._space = space
        self._random = random.Random(seed)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """The space already holds the workload."""

    def apply(self, trace: Trace, _: Any) -> Trace:
        point = list(self._space.point_of(trace))
        position, choices = self._random.choice(list(enumerate(self._space.knobs.values())))
        point[position] = self._random.randrange(len(choices))
        return self._space.sampling_trace(tuple(point))

    def clone(self) -> Any:
        return _TurnOneKnob(self._space, self._random.getrandbits(31))
