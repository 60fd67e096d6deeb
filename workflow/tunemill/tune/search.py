"""The search of one task: which variant to try next, what each trial showed, and who is in the
final."""

import functools
import json
import logging
import math
import statistics
import uuid
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from tunemill.database.history import FinishedSearch, Limits, StopReason, Trial
from tunemill.database.journal import Journal
from tunemill.database.payloads import record_id
from tunemill.tune.additions import Addition, search_space
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.contexts import Shared
from tunemill.tune.plan import PlannedTask, estimated_us
from tunemill.tune.timer import Timing
from tunemill.tune.variant import Candidate, VariantSearch
from tunemill.tune.warm_start import WarmStart
from tunemill.tune.workers import CandidateError

# A variant that is this much slower than the best gets 1/e as many trials.
_VARIANT_GAP = 0.1
_REAL_GAIN = 0.98
_FINALISTS = 4
_CONTENDER = 1.15
_FAILURES_WHEN_HOPELESS = 8

_log = logging.getLogger(__name__)


class TaskSearch:
    def __init__(
        self, planned: PlannedTask, journal: Journal, warm_start: WarmStart, shared: Shared
    ) -> None:
        self.task = planned.task
        self.calls = planned.calls
        self.min_trials = planned.min_trials
        self.journal = journal
        self.trials = journal.history.live_trials()
        self.kernels: dict[str, BuiltKernel] = {}
        """The trials that have been built in this job, by id."""
        self.in_flight: list[Candidate] = []
        self.seconds = journal.history.charged_seconds()
        self.failure: str | None = None
        self.rejected: list[str] = []
        """The finalists that failed their second check in this job."""
        self._unjournaled_seconds = 0.0
        self._warm_start = warm_start
        self._shared = shared
        self._variants: dict[str, VariantSearch] = {}
        self._additions = [
            addition
            for addition in planned.additions
            if not any(addition.is_in(trial.variant, trial.knobs) for trial in self.trials)
        ]
        self._is_dry = False
        self._best: dict[str, Trial] = {}
        self.trials_since_gain = 0
        for trial in self.trials:
            self._rank(trial)

    @property
    def count(self) -> int:
        return len(self.trials) + len(self.in_flight)

    @property
    def best(self) -> Trial | None:
        return min(self._best.values(), key=_steady, default=None)

    @property
    def latency_us(self) -> float:
        return _steady(self.best) if self.best else estimated_us(self.task)

    @property
    def yardstick(self) -> Trial | None:
        """The trial that every other is timed beside, to cancel the machine's drift: normally the
        default schedule. TVM's own spaces have none, and their first trial may be very slow."""
        if not self.task.has_design_space:
            return None
        return next((trial for trial in self.trials if trial.id in self.journal.payloads), None)

    def own_stop(self) -> StopReason | None:
        """Why this task is over whatever the budget, if it is."""
        is_hopeless = self.best is None and len(self.trials) >= _FAILURES_WHEN_HOPELESS
        if self.failure or (is_hopeless and self.task.has_design_space):
            return "failed"
        return "exhausted" if self._is_dry else None

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        self._unjournaled_seconds += seconds

    def propose(self) -> Candidate | None:
        candidate = self._propose_addition() or self._propose_any()
        if candidate is None:
            self._is_dry = True
        else:
            self.in_flight.append(candidate)
        return candidate

    def _propose_addition(self) -> Candidate | None:
        """Each addition comes first: a variant at its defaults, a value in its variant's best."""
        ranks = {name: rank for rank, name in enumerate(self._variants_by_promise())}
        self._additions.sort(key=lambda addition: ranks[addition.variant])
        while self._additions:
            addition = self._additions.pop(0)
            if candidate := self._variant(addition.variant).propose_at(self._knobs_for(addition)):
                return candidate
        return None

    def _knobs_for(self, addition: Addition) -> dict[str, str]:
        if addition.knob is None or addition.value is None:
            return {}
        best = self._best.get(addition.variant)
        return (best.knobs if best else {}) | {addition.knob: addition.value}

    def _propose_any(self) -> Candidate | None:
        for name in self._variants_by_promise():
            variant = self._variant(name)
            if variant.is_dry or (len(self.task.variants) == 1 and not variant.has_choices):
                continue
            if candidate := variant.propose():
                return candidate
        return None

    def abandon(self, candidate: Candidate) -> None:
        """The time ran out first. A later search may still try the candidate."""
        self.in_flight.remove(candidate)
        self._is_dry = False
        self._variants.pop(candidate.variant.name, None)

    def add_timing(
        self, candidate: Candidate, kernel: BuiltKernel, timing: Timing, yardstick: Trial | None
    ) -> None:
        latency_us = steady_us = statistics.median(timing.samples)
        if yardstick is not None:
            pairs = zip(timing.samples, timing.baseline, strict=True)
            steady_us = _steady(yardstick) * statistics.median(own / other for own, other in pairs)
        record = candidate.record(timing.samples)
        identity = record_id(candidate.variant.workload_id, record)
        self.kernels[identity] = kernel
        outcome = {"status": "ok", "latency_us": latency_us, "steady_us": steady_us}
        self._add(candidate, identity, record, outcome)

    def add_error(self, candidate: Candidate, error: CandidateError) -> None:
        outcome = {"status": error.status, "error": error.message}
        self._add(candidate, uuid.uuid4().hex, None, outcome)

    def trace(self, trial: Trial) -> Any:
        return json.loads(self.journal.payloads[trial.id].read())[0]

    def finalists(self) -> list[Trial]:
        """The best trials, each close variant's best, the default, and the winner so far."""
        eligible = self.journal.payloads.keys() - self.journal.history.rejected()
        recorded = [trial for trial in self.trials if trial.id in eligible]
        if not recorded:
            return []
        ranked = sorted(recorded, key=_steady)
        standing = self.journal.history.best_search()
        contenders = [*ranked[:_FINALISTS], *self._best.values()]
        chosen = [each for each in contenders if _steady(each) <= _steady(ranked[0]) * _CONTENDER]
        chosen += filter(None, [self.yardstick, standing.winner if standing else None])
        distinct = {trial.id: trial for trial in chosen if trial.id in eligible}
        return list(distinct.values())

    def is_confirmed(self) -> bool:
        """Whether a winner stands that no trial has challenged since."""
        history = self.journal.history
        confirmed = [verdict.finished_at for verdict in history.searches if verdict.winner]
        working = [trial.measured_at for trial in self.trials if trial.status == "ok"]
        return bool(confirmed) and max(confirmed) > max(working)

    def conclude(self, stop: StopReason, finalists: dict[str, float]) -> None:
        history = self.journal.history
        winner = history.trials[min(finalists, key=finalists.__getitem__)] if finalists else None
        failure = None if winner else self.failure or self._why_nothing_ran()
        if failure or self.failure:
            _log.warning("%s: %s", self.task.name, failure or self.failure)
        is_default = self.yardstick is not None and self.yardstick is self.trials[0]
        verdict = FinishedSearch(
            limits=Limits.of(self._shared.settings),
            space={} if failure else search_space(self.task, self._shared.target),
            stop="failed" if failure else stop,
            winner=winner,
            finalists=finalists,
            rejected=tuple(self.rejected),
            default_us=finalists.get(self.trials[0].id) if is_default else None,
            failure=failure,
            seconds=self._take_seconds(),
            finished_at=datetime.now(UTC),
        )
        self.journal.add_search(verdict)

    def _why_nothing_ran(self) -> str | None:
        """Wrong numbers alone do not fail a model: a kernel that ends in a comparison or a
        rounding turns the last bit into a whole step. It goes without a record, and the model's
        own check decides. Nor do a few bad draws from TVM's spaces, or schedules that TVM refuses,
        for which compile has fallbacks."""
        if not self.trials or not self.task.has_design_space:
            return None
        statuses = {trial.status for trial in self.trials}
        if statuses & {"ok", "wrong"} or statuses == {"fail_build"}:
            return None
        return f"no schedule ran; the first gave {self.trials[0].status}: {self.trials[0].error}"

    def _add(
        self, candidate: Candidate, identity: str, record: bytes | None, outcome: dict[str, Any]
    ) -> None:
        trial = Trial(
            id=identity,
            variant=candidate.variant.name,
            workload=candidate.variant.workload_id,
            knobs=candidate.knobs,
            code=candidate.code,
            seconds=self._take_seconds(),
            measured_at=datetime.now(UTC),
            **outcome,
        )
        self.journal.add_trial(trial, record)
        self.in_flight.remove(candidate)
        self.trials.append(trial)
        self._rank(trial)
        if trial.error is not None and self.task.has_design_space:
            _log.warning("%s %s: %s: %s", self.task.name, trial.variant, trial.status, trial.error)
        candidate.variant.observe(candidate, trial.steady_us)

    def _take_seconds(self) -> float:
        seconds, self._unjournaled_seconds = self._unjournaled_seconds, 0.0
        return seconds

    def _rank(self, trial: Trial) -> None:
        is_gain = _steady(trial) < _steady(self.best) * _REAL_GAIN
        self.trials_since_gain = 0 if is_gain else self.trials_since_gain + 1
        earlier = self._best.get(trial.variant)
        if _steady(trial) < _steady(earlier):
            self._best[trial.variant] = trial
        # Only a gain is news to other tasks: they have defaults of their own.
        if earlier is not None and _steady(trial) < _steady(earlier) * _REAL_GAIN:
            self._warm_start.add(self.journal.history.task, trial)

    def _variants_by_promise(self) -> list[str]:
        """Each variant's default comes first. After that, the faster a variant, the more trials."""
        tried = Counter(trial.variant for trial in self.trials)
        tried.update(candidate.variant.name for candidate in self.in_flight)
        best_us = self.latency_us

        def reluctance(name: str) -> float:
            if not tried[name]:
                return -math.inf
            if name not in self._best:
                is_pending = any(each.variant.name == name for each in self.in_flight)
                return math.log(tried[name]) + (3 if is_pending else 10)
            gap = math.log(_steady(self._best[name]) / best_us)
            return math.log(tried[name]) + gap / _VARIANT_GAP

        return sorted(self.task.variants, key=reluctance)

    def _variant(self, name: str) -> VariantSearch:
        if name not in self._variants:
            hints = functools.partial(self._warm_start.hints, self.journal.history.task, name)
            self._variants[name] = VariantSearch(self.task, name, self.journal, hints, self._shared)
        return self._variants[name]


def _steady(trial: Trial | None) -> float:
    return trial.steady_us if trial and trial.steady_us else math.inf
