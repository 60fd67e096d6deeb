"""The search of one variant of a task: one MetaSchedule workload, context and strategy."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import tvm_ffi
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import Trace

from tunemill.backends import spaces
from tunemill.database import payloads
from tunemill.database.history import Trial
from tunemill.database.intrinsics import load_intrinsics
from tunemill.database.journal import Journal
from tunemill.kernels.tasks import Task
from tunemill.tune.contexts import Shared, design_space_of, tvm_strategy
from tunemill.tune.guided import GuidedSearch, Hints
from tunemill.tune.knobs import KnobSpace, ScheduleError
from tunemill.tune.surrogate import Point

_BATCH = 16
_NO_LIMIT = 2**30
_REPEATS_WHEN_DRY = 64
_RECORDS_RELEARNT = 16
_FOREIGN_RECORDS_TRIED = 2


@dataclass(eq=False)
class Candidate:
    variant: "VariantSearch"
    knobs: dict[str, str]
    proposal: ms.MeasureCandidate | None
    """None if the schedule could not be applied."""
    code: str = ""
    error: str | None = None

    def record(self, samples_us: list[float]) -> bytes:
        return payloads.encode(self.variant.record(self.proposal, samples_us).as_json())

    def trace(self) -> Any:
        return json.loads(self.record([1.0]))[0]


class VariantSearch:
    def __init__(
        self, task: Task, name: str, journal: Journal, hints: Hints, shared: Shared
    ) -> None:
        self.name = name
        self.is_dry = False
        self._journal = journal
        self._hints = hints
        self._shared = shared
        self._earlier = [each for each in journal.history.live_trials() if each.variant == name]
        self._seed = shared.seed(task.id, name, len(self._earlier))
        self._module = spaces.workload(task, name, shared.target)
        design_space = design_space_of(task, name, shared.target)
        self._space = KnobSpace(design_space, self._module) if design_space else None
        self._queue: deque[ms.MeasureCandidate] = deque()
        self._results: list[tuple[ms.MeasureCandidate, ms.runner.RunnerResult]] = []
        self._memory = ms.database.MemoryDatabase()
        self._workload = self._memory.commit_workload(self._module)
        self._workload_json = payloads.encode(self._workload.as_json())
        self._times = {self._code_today(trial): trial.steady_us for trial in self._earlier}
        self._proposed = set(self._times)
        self._strategy = shared.settings.strategy
        if self._space is None and self._strategy in ("auto", "guided"):
            self._strategy = "evolutionary"
        elif self._strategy == "auto":
            self._strategy = "guided"
        self._needs_default = self._space is not None and not any(
            point == self._space.default for point, _ in self._earlier_points(self._space)
        )

    @property
    def has_choices(self) -> bool:
        return self._space is None or any(len(each) > 1 for each in self._space.knobs.values())

    @cached_property
    def workload_id(self) -> str:
        return self._journal.add_workload(self._workload_json)

    def propose(self) -> Candidate | None:
        """The next schedule that differs from all before it, or None when there is none."""
        repeats = 0
        # The guided strategy never repeats a point, and knows when it has had them all.
        while repeats < _REPEATS_WHEN_DRY or self._strategy == "guided":
            try:
                proposal = self._next_proposal()
            except ScheduleError as error:
                return Candidate(self, error.knobs, None, error=str(error))
            if proposal is None:
                break
            if candidate := self._if_new(proposal):
                return candidate
            repeats += 1
        self.is_dry = True
        return None

    def propose_at(self, knobs: dict[str, str]) -> Candidate | None:
        """The schedule with these values and otherwise the defaults, unless it has been timed."""
        if self._space is None:
            return self.propose()
        point = self._space.nearest_point(knobs)
        if point == self._space.default:
            self._needs_default = False
        try:
            return self._if_new(self._space.candidate(point))
        except ScheduleError as error:
            return Candidate(self, error.knobs, None, error=str(error))

    def observe(self, candidate: Candidate, steady_us: float | None) -> None:
        if candidate.proposal is not None:
            self._times[candidate.code] = steady_us
            self._results.append((candidate.proposal, _result(steady_us)))

    def record(self, proposal: Any, samples_us: list[float]) -> ms.database.TuningRecord:
        seconds = [sample / 1e6 for sample in samples_us]
        target = self._shared.tvm_target
        trace, arguments = proposal.sch.trace, proposal.args_info
        return ms.database.TuningRecord(trace, self._workload, seconds, target, arguments)

    def _if_new(self, proposal: ms.MeasureCandidate) -> Candidate | None:
        code = _code_of(proposal.sch)
        if code not in self._proposed:
            self._proposed.add(code)
            return Candidate(self, self._knobs_of(proposal), proposal, code)
        if self._strategy == "guided" and code in self._times:
            self._results.append((proposal, _result(self._times[code])))
        return None

    def _code_today(self, trial: Trial) -> str:
        """A release may change a workload's arithmetic, and so the hash of each of its trials."""
        if self._space is None or trial.workload == payloads.workload_id(self._workload_json):
            return trial.code
        if trial.id in self._journal.payloads:
            schedule = Schedule(self._module)
            trace = json.loads(self._journal.payloads[trial.id].read())[0]
            Trace.apply_json_to_schedule(trace, schedule)
            return _code_of(schedule)
        proposal = self._proposal_of(trial)
        return _code_of(proposal.sch) if proposal else trial.code

    def _proposal_of(self, trial: Trial) -> ms.MeasureCandidate | None:
        """An earlier trial in today's space, where its knobs may have other positions."""
        if self._space is None:
            fields = json.loads(self._journal.payloads[trial.id].read())
            return ms.database.TuningRecord.from_json(fields, self._workload).as_measure_candidate()
        if self._space.holds(trial.knobs):
            with suppress(ScheduleError):  # it was a failed trial
                return self._space.candidate(self._space.nearest_point(trial.knobs))
        return None

    def _earlier_points(self, space: KnobSpace) -> list[tuple[Point, float | None]]:
        """Where the earlier trials lie, unless the space has lost them, and their latencies."""
        kept = (trial for trial in self._earlier if space.holds(trial.knobs))
        return [(space.nearest_point(trial.knobs), trial.steady_us) for trial in kept]

    def _knobs_of(self, proposal: ms.MeasureCandidate) -> dict[str, str]:
        return self._space.values(self._space.point_of(proposal.sch.trace)) if self._space else {}

    def _next_proposal(self) -> ms.MeasureCandidate | None:
        if self._space is not None and self._needs_default:
            self._needs_default = False
            return self._space.candidate(self._space.default)
        if not self.has_choices:
            return None
        context = self._context
        if not self._queue:
            self._learn(context)
            self._queue.extend(context.generate_measure_candidates() or ())
        return self._queue.popleft() if self._queue else None

    def _learn(self, context: ms.TuneContext) -> None:
        if not self._results:
            return
        proposals, results = (list(each) for each in zip(*self._results, strict=True))
        self._results = []
        context.notify_runner_results(proposals, results)
        if self._strategy == "evolutionary":
            self._shared.cost_model.update(context, proposals, results)
            for proposal, result in zip(proposals, results, strict=True):
                if result.run_secs:
                    steady_us = float(result.run_secs[0]) * 1e6
                    self._memory.commit_tuning_record(self.record(proposal, [steady_us]))

    @cached_property
    def _context(self) -> ms.TuneContext:
        shared, space = self._shared, self._space
        if space is None:
            load_intrinsics(shared.tvm_target)
            generator, threads = ms.space_generator.PostOrderApply(), shared.cores
            foreign = shared.database.foreign_records(self._module, shared.target)
            for record in islice(foreign, _FOREIGN_RECORDS_TRIED):
                self._queue.append(record.as_measure_candidate())
        else:
            generator, threads = space.generator(self._seed), 1
        if space is not None and self._strategy == "guided":
            strategy = GuidedSearch(space, self._earlier_points(space), self._hints, self._seed)
        else:
            strategy = tvm_strategy(self._strategy)
        context = shared.context(self._module, generator, strategy, self._seed, threads)
        cost_model = None
        if self._strategy == "evolutionary":
            cost_model = shared.cost_model
            self._relearn()
        context.pre_tuning(_NO_LIMIT, _BATCH, database=self._memory, cost_model=cost_model)
        return context

    def _relearn(self) -> None:
        """Give a resumed evolutionary search its best schedules back, to train on and mutate."""
        recorded = [each for each in self._earlier if each.id in self._journal.payloads]
        for trial in sorted(recorded, key=lambda each: each.steady_us or 0)[:_RECORDS_RELEARNT]:
            if proposal := self._proposal_of(trial):
                self._results.append((proposal, _result(trial.steady_us)))


def _code_of(schedule: Schedule) -> str:
    return f"{tvm_ffi.structural_hash(schedule.mod):x}"


def _result(steady_us: float | None) -> ms.runner.RunnerResult:
    if steady_us is None:
        return ms.runner.RunnerResult(None, "the trial failed")
    return ms.runner.RunnerResult([steady_us / 1e6], None)
