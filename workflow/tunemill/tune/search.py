"""The search of one task: which variant to try next, its trials, and its winner."""

import logging
import math
import statistics
import uuid
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from tunemill.database import payloads
from tunemill.database.history import FinishedSearch, Limits, StopReason, Trial
from tunemill.database.journal import Journal
from tunemill.kernels.variant import Variant
from tunemill.tune.additions import search_space
from tunemill.tune.job import TuningJob
from tunemill.tune.plan import PlannedTask, estimated_us
from tunemill.tune.strategies.user import UserStrategy
from tunemill.tune.timer import Timing
from tunemill.tune.variant import Candidate, VariantSearch

# A variant that is this much slower than the best gets 1/e as many trials.
_VARIANT_GAP = 0.1
# A trial is a gain if it takes less than this share of the best time so far.
_GAIN = 0.98
_FINALISTS = 4
_FINALIST_SLOWDOWN = 1.15
_MAX_FAILURES = 8

_log = logging.getLogger(__name__)


class TaskSearch:
    def __init__(self, planned: PlannedTask, journal: Journal, job: TuningJob) -> None:
        self.task = planned.task
        self.calls = planned.calls
        self.is_optional = planned.is_optional
        self.min_trials = self._planned_trials = planned.min_trials
        self.journal = journal
        self.trials = journal.history.live_trials()
        self.trials_since_gain = 0
        self.in_flight: list[Candidate] = []
        self.seconds = journal.history.charged_seconds()
        self.failure: str | None = None
        self._ended: StopReason | None = None
        self._job = job
        self._unjournaled_seconds = 0.0
        self._variants: dict[str, VariantSearch] = {}
        self._additions = [
            addition
            for addition in planned.additions
            if not any(addition.is_in(trial) for trial in self.trials)
        ]
        self._best: dict[str, Trial] = {}
        for trial in self.trials:
            self._rank(trial)

    @property
    def count(self) -> int:
        return len(self.trials) + len(self.in_flight)

    @property
    def best(self) -> Trial | None:
        return min(self._best.values(), key=_latency, default=None)

    @property
    def latency_us(self) -> float:
        return _latency(self.best) if self.best else estimated_us(self.task)

    @property
    def baseline(self) -> Trial | None:
        """The trial that every other is timed beside, to cancel the machine's drift: normally the
        default schedule. TVM's own spaces have none, and their first trial may be very slow."""
        recorded = (trial for trial in self.trials if trial.id in self.journal.payloads)
        return next(recorded, None) if self.task.has_design_space else None

    @property
    def has_untried_method(self) -> bool:
        tried = [trial.variant for trial in self.trials] + [c.variant.name for c in self.in_flight]
        methods = {Variant.named(name).method for name in tried}
        return any(Variant.named(name).method not in methods for name in self.task.variants[:2])

    def own_stop(self) -> StopReason | None:
        """Why this search is over, whatever budget is left."""
        all_failed = self.best is None and len(self.trials) >= _MAX_FAILURES
        return "failed" if self.failure or all_failed else self._ended

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        self._unjournaled_seconds += seconds

    def propose(self) -> Candidate | None:
        if candidate := self._propose_addition() or self._propose_any():
            self.in_flight.append(candidate)
        elif any(isinstance(each.strategy, UserStrategy) for each in self._variants.values()):
            self._ended = "strategy"  # it may have left points that another strategy would try
        else:
            self._ended = "exhausted"
        return candidate

    def abandon(self, candidate: Candidate) -> None:
        """The time ran out first. A later search may still try the candidate."""
        self.in_flight.remove(candidate)
        self._ended = "minutes"

    def add_timing(self, candidate: Candidate, timing: Timing) -> Trial:
        latency_us = steady_us = statistics.median(timing.samples)
        if timing.baseline:
            pairs = zip(timing.samples, timing.baseline, strict=True)
            steady_us = _latency(self.baseline) * statistics.median(a / b for a, b in pairs)
        record = candidate.variant.space.record(candidate.schedule, timing.samples)
        fields = {"status": "ok", "latency_us": latency_us, "steady_us": steady_us}
        return self.add_trial(candidate, payloads.encode(record.as_json()), **fields)

    def add_trial(self, candidate: Candidate, record: bytes | None = None, **fields: Any) -> Trial:
        variant = candidate.variant
        workload = self.journal.add_workload(variant.workload_json)
        trial = Trial(
            id=payloads.record_id(workload, record) if record else uuid.uuid4().hex,
            variant=variant.name,
            workload=workload,
            knobs=variant.space.format(candidate.proposal),
            code=candidate.code,
            seconds=self._take_seconds(),
            measured_at=datetime.now(UTC),
            **fields,
        )
        self.journal.add_trial(trial, record)
        self.in_flight.remove(candidate)
        self.trials.append(trial)
        self._rank(trial)
        if trial.error is not None and self.task.has_design_space:
            _log.warning("%s %s: %s: %s", self.task.name, trial.variant, trial.status, trial.error)
        if self.best is None and not self.task.has_design_space:
            # TVM's spaces hold some bad schedules, so the few that a budget allows prove nothing.
            self.min_trials = max(self.min_trials, min(len(self.trials) + 1, _MAX_FAILURES))
        elif not self.task.has_design_space:
            self.min_trials = self._planned_trials
        variant.observe(candidate, trial.steady_us)
        if self._ended == "strategy":  # it may have been waiting for this result
            self._ended = None
        return trial

    def finalists(self) -> list[Trial]:
        """The trials to time again: the fastest, the baseline and any earlier winner."""
        eligible = self.journal.payloads.keys() - self.journal.history.rejected()
        ranked = sorted((trial for trial in self.trials if trial.id in eligible), key=_latency)
        if not ranked:
            return []
        limit = _latency(ranked[0]) * _FINALIST_SLOWDOWN
        chosen = [t for t in [*ranked[:_FINALISTS], *self._best.values()] if _latency(t) <= limit]
        chosen += filter(None, [self.baseline, self.journal.history.winner()])
        return list({trial.id: trial for trial in chosen if trial.id in eligible}.values())

    def finish(
        self,
        stop: StopReason,
        finalists: dict[str, float],
        rejected: list[str],
        alternatives: dict[str, float] | None = None,
    ) -> None:
        trials = self.journal.history.trials
        winner = trials[min(finalists, key=finalists.__getitem__)] if finalists else None
        failure = None if winner else self.failure or self._why_nothing_ran()
        if failure or self.failure:
            _log.warning("%s: %s", self.task.name, failure or self.failure)
        has_default = self.baseline is not None and self.baseline is self.trials[0]
        search = FinishedSearch(
            limits=Limits.of(self._job.settings),
            space={} if failure else search_space(self.task, self._job.target),
            stop="failed" if failure else stop,
            winner=winner,
            finalists=finalists,
            rejected=tuple(rejected),
            default_us=finalists.get(self.trials[0].id) if has_default else None,
            alternatives=alternatives or {},
            failure=failure,
            seconds=self._take_seconds(),
            finished_at=datetime.now(UTC),
        )
        self.journal.add_search(search)

    def _propose_addition(self) -> Candidate | None:
        """A new variant is tried at its defaults, and a new value in its variant's best trial."""
        order = self._variants_by_promise()
        self._additions.sort(key=lambda addition: order.index(addition.variant))
        while self._additions:
            addition = self._additions.pop(0)
            variant, best = self._variant(addition.variant), self._best.get(addition.variant)
            if addition.knob is None:
                candidate = variant.propose()
            else:
                knobs = (best.knobs if best else {}) | {addition.knob: str(addition.value)}
                candidate = variant.candidate(variant.space.parse(knobs))
            if candidate:
                return candidate
        return None

    def _propose_any(self) -> Candidate | None:
        for variant in map(self._variant, self._variants_by_promise()):
            has_choices = variant.space.has_choices or len(self.task.variants) > 1
            if has_choices and not variant.is_exhausted and (candidate := variant.propose()):
                return candidate
        return None

    def _variants_by_promise(self) -> list[str]:
        """The first two come first, and the n-th once the best has had n trials. Of those that are
        tried, the faster a variant, the more trials."""
        in_flight = [candidate.variant.name for candidate in self.in_flight]
        tried = Counter([*(trial.variant for trial in self.trials), *in_flight])

        def penalty(name: str) -> float:
            if not tried[name]:
                rank = self.task.variants.index(name)
                return math.log(rank) if rank > 1 else -math.inf
            if name not in self._best:  # it has no result yet, or only failures
                return math.log(tried[name]) + (3 if name in in_flight else 10)
            gap = math.log(_latency(self._best[name]) / self.latency_us)
            return math.log(tried[name]) + gap / _VARIANT_GAP

        return sorted(self.task.variants, key=penalty)

    def _variant(self, name: str) -> VariantSearch:
        if name not in self._variants:
            self._variants[name] = VariantSearch(self.task, name, self.journal, self._job)
        return self._variants[name]

    def _rank(self, trial: Trial) -> None:
        is_gain = _latency(trial) < _latency(self.best) * _GAIN
        self.trials_since_gain = 0 if is_gain else self.trials_since_gain + 1
        earlier = self._best.get(trial.variant)
        if _latency(trial) < _latency(earlier):
            self._best[trial.variant] = trial
        # Other tasks try their own defaults anyway, so only an improvement is a useful hint.
        if earlier is not None and _latency(trial) < _latency(earlier) * _GAIN:
            self._job.warm_start.add(self.journal.history.task, trial)

    def _why_nothing_ran(self) -> str | None:
        """A failed search costs no budget, and is tried again. In our own spaces, compile has
        fallbacks for the schedules that TVM refuses. Wrong numbers are left to the model's check,
        because a final comparison or rounding turns a difference in the last bit into a large one.
        """
        statuses = {trial.status for trial in self.trials}
        harmless = {"fail_build"} if self.task.has_design_space else set()
        if statuses & {"ok", "wrong"} or statuses <= harmless:
            return None
        return f"no schedule ran; the first gave {self.trials[0].status}: {self.trials[0].error}"

    def _take_seconds(self) -> float:
        seconds, self._unjournaled_seconds = self._unjournaled_seconds, 0.0
        return seconds


def _latency(trial: Trial | None) -> float:
    return trial.steady_us if trial and trial.steady_us else math.inf
