"""MetaSchedule's strategies: `evolutionary`, `replay-trace` and `replay-func`.

They search by replaying a trace with other decisions. Our schedules branch in Python on their
knobs, so a replay would not change them. In our spaces the trace therefore only samples the knobs,
and a postprocessor applies the chosen schedule, so that the cost model can read its features.
"""

import math
import random
from collections import deque
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.logging import get_logger, get_logging_func
from tvm.s_tir.schedule import Trace

from tunemill.database.database import Database
from tunemill.database.intrinsics import load_intrinsics
from tunemill.targets.tvm_target import tvm_target
from tunemill.tune.space import Choice, Proposal, Space

# TVM's default population of 512 suits hours of search: one generation would take our minutes.
EVOLUTION = {"population_size": 64, "init_min_unmeasured": 8, "genetic_num_iters": 2}
_BATCH = 16
_NO_LIMIT = 2**30
_FOREIGN_RECORDS_TRIED = 2
_ANNOTATION = "tunemill.knob."


class MetaScheduleSearch:
    def __init__(
        self, name: str, space: Space, cost_model: Any, database: Database, cores: int
    ) -> None:
        self._name = name
        self._space = space
        self._cost_model = cost_model
        self._cores = cores
        self._measured = ms.database.MemoryDatabase()
        self._results: list[tuple[Proposal, float | None]] = []
        self._queue: deque[ms.MeasureCandidate] = deque()
        if not space.task.has_design_space:
            load_intrinsics(tvm_target(space.target))
            foreign = database.foreign_records(space.workload.mod, space.target)
            for record in islice(foreign, _FOREIGN_RECORDS_TRIED):
                self._queue.append(record.as_measure_candidate())

    def propose(self) -> Proposal | None:
        if not self._queue:
            if self._cost_model and self._results:
                self._learn()
            self._queue.extend(self._context.generate_measure_candidates() or ())
        if not self._queue:
            return None
        space, schedule = self._space, self._queue.popleft().sch
        return _choice(space, schedule.trace) if space.knobs else space.trace_json(schedule)

    def observe(self, proposal: Proposal, latency_us: float | None) -> None:
        self._results.append((proposal, latency_us))

    def _learn(self) -> None:
        """Give the evolutionary search results to train on and to mutate. A resumed search may
        have thousands, and takes only the fastest."""
        fastest = sorted(self._results, key=lambda result: result[1] or math.inf)[: 2 * _BATCH]
        self._results = []
        candidates, results = [], []
        for proposal, latency_us in fastest:
            schedule = Schedule(self._space.workload.mod)
            with suppress(Exception):  # its trial has already recorded the error
                self._space.apply(schedule, proposal)
            record = self._space.record(schedule, [latency_us] if latency_us else [])
            candidates.append(ms.MeasureCandidate(schedule, record.args_info))
            results.append(ms.runner.RunnerResult(record.run_secs, None))
            if latency_us:
                self._measured.commit_tuning_record(record)
        self._context.notify_runner_results(candidates, results)
        self._cost_model.update(self._context, candidates, results)

    @cached_property
    def _context(self) -> ms.TuneContext:
        space = self._space
        generator, threads = ms.space_generator.PostOrderApply(), self._cores
        if space.task.has_design_space:
            mutators = {_ChangeOneKnob(space, space.seed): 1.0}
            postprocs = [_ApplyKnobs(space)] if self._cost_model else []
            sample = partial(_sample_knobs, space)
            generator = ms.space_generator.ScheduleFn(sample, [], postprocs, mutators)
            threads = 1
        options = EVOLUTION if self._name == "evolutionary" else {}
        strategy = ms.SearchStrategy.create(self._name, **options)
        target, log = tvm_target(space.target), get_logging_func(get_logger(__name__))
        # TVM 0.27's Python constructor would load every target's intrinsics; see `intrinsics`.
        context = _ffi_api.TuneContext(
            space.workload.mod, target, generator, strategy, "main", threads, space.seed, log
        )
        _ffi_api.TuneContextInitialize(context)
        context.pre_tuning(_NO_LIMIT, _BATCH, database=self._measured, cost_model=self._cost_model)
        return context


def _sample_knobs(space: Space, schedule: Schedule, choice: Choice | None = None) -> None:
    """Each sample annotates a block, because TVM drops samples that nothing uses."""
    for name, values in space.knobs.items():
        count, decision = len(values), values.index(choice[name]) if choice else None
        sample = schedule.sample_categorical(list(range(count)), [1 / count] * count, decision)
        schedule.annotate(_annotated_block(schedule), _ANNOTATION + name, sample)


def _choice(space: Space, trace: Trace) -> Choice:
    """A trace's first decisions are the knobs, in order."""
    _, decisions = trace.as_json()
    return space.choice_at([int(index) for _, index in decisions[: len(space.knobs)]])


def _annotated_block(schedule: Schedule) -> Any:
    """Not the root: once that is annotated, TVM 0.27 edits the shared workload in place."""
    return schedule.get_child_blocks(schedule.get_sblock("root"))[0]


@derived_object
class _ApplyKnobs(ms.postproc.PyPostproc):
    def __init__(self, space: Space) -> None:
        self._space = space

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """The space already holds the workload."""

    def apply(self, schedule: Schedule) -> bool:
        block = _annotated_block(schedule)
        keys = [key for key in schedule.get(block).annotations if key.startswith(_ANNOTATION)]
        for key in keys:
            schedule.unannotate(block, key)
        if keys:  # without them it is a measured record, which is already scheduled
            with suppress(Exception):  # if it is proposed, its trial records the error
                self._space.apply(schedule, _choice(self._space, schedule.trace))
        return True

    def clone(self) -> Any:
        return _ApplyKnobs(self._space)


@derived_object
class _ChangeOneKnob(ms.mutator.PyMutator):
    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._random = random.Random(seed)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """The space already holds the workload."""

    def apply(self, trace: Trace, _: Any) -> Trace:
        name, values = self._random.choice(list(self._space.knobs.items()))
        choice = _choice(self._space, trace) | {name: self._random.choice(values)}
        schedule = Schedule(self._space.workload.mod)
        _sample_knobs(self._space, schedule, choice)
        return schedule.trace

    def clone(self) -> Any:
        return _ChangeOneKnob(self._space, self._random.getrandbits(31))
