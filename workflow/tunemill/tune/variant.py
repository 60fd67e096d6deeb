"""The search of one variant: a strategy's proposals become schedules, each measured only once."""

from dataclasses import dataclass

import tvm_ffi
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import Trace

from tunemill.database import payloads
from tunemill.database.history import Trial
from tunemill.database.journal import Journal
from tunemill.kernels.tasks import Task
from tunemill.tune.job import TuningJob
from tunemill.tune.space import Proposal, Space

# Random sampling never ends by itself, so this many repeated proposals in a row end it.
_MAX_REPEATS = 64


@dataclass(eq=False)
class Candidate:
    variant: "VariantSearch"
    proposal: Proposal
    schedule: Schedule | None = None
    code: str = ""
    error: str | None = None
    """Why TVM refused the schedule."""


class VariantSearch:
    def __init__(self, task: Task, name: str, journal: Journal, job: TuningJob) -> None:
        earlier = [trial for trial in journal.history.live_trials() if trial.variant == name]
        seed = job.seed(task.id, name, len(earlier))
        self.name = name
        self.space = Space(task, name, job.target, seed, job.warm_start)
        self.strategy = job.strategy(self.space)
        self.workload_json = payloads.encode(self.space.workload.as_json())
        self._journal = journal
        self.is_exhausted = False
        self._needs_default = task.has_design_space
        self._proposed: set[str] = set()
        self._latencies: dict[str, float | None] = {}
        """By the hash of the scheduled kernel."""
        self._in_flight: set[str] = set()
        for trial in earlier:
            self._resume(trial)

    def propose(self) -> Candidate | None:
        """The default, and after it the strategy's next schedule that differs from all before."""
        if self._needs_default:
            self._needs_default = False
            if candidate := self.candidate(self.space.default):
                return candidate
        repeats = 0
        while repeats < _MAX_REPEATS and (proposal := self.strategy.propose()) is not None:
            repeats = repeats + 1 if repr(proposal) in self._proposed else 0
            if candidate := self.candidate(proposal):
                return candidate
        self.is_exhausted = True
        return None

    def candidate(self, proposal: Proposal) -> Candidate | None:
        """None if an earlier proposal gave the same kernel. The strategy gets that one's result."""
        if repr(proposal) in self._proposed:
            return None
        self._proposed.add(repr(proposal))
        try:
            schedule = self.space.schedule(proposal)
        except Exception as error:  # it becomes a failed trial, with this message
            return Candidate(self, proposal, error=f"{type(error).__name__}: {error}")
        code = _code_of(schedule)
        if code in self._latencies:
            self.strategy.observe(proposal, self._latencies[code])
        elif code not in self._in_flight:
            self._in_flight.add(code)
            return Candidate(self, proposal, schedule, code)
        return None

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self.is_exhausted = False  # the strategy may have been waiting for this result
        self._latencies[candidate.code] = latency_us
        self.strategy.observe(candidate.proposal, latency_us)

    def _resume(self, trial: Trial) -> None:
        """Take in an earlier run's trial. A release may since have changed the space."""
        space, code, is_recorded = self.space, trial.code, trial.id in self._journal.payloads
        if not space.task.has_design_space:
            if is_recorded:
                self.strategy.observe(self._journal.trace(trial), trial.steady_us)
        else:
            choice = space.parse(trial.knobs)
            texts = space.format(choice)
            if all(trial.knobs.get(name, text) == text for name, text in texts.items()):
                self.strategy.observe(choice, trial.steady_us)
                self._needs_default &= choice != space.default
            if texts == trial.knobs and not is_recorded:
                self._proposed.add(repr(choice))
            if is_recorded and trial.workload != payloads.workload_id(self.workload_json):
                # The workload's arithmetic has changed, and with it every kernel's hash.
                schedule = Schedule(space.workload.mod)
                Trace.apply_json_to_schedule(self._journal.trace(trial), schedule)
                code = _code_of(schedule)
        self._latencies[code] = trial.steady_us


def _code_of(schedule: Schedule) -> str:
    return f"{tvm_ffi.structural_hash(schedule.mod):x}"
