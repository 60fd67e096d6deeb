"""Spending a batch's trials and time where they gain the most."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from tunemill.config.tuning import TuningConfig
from tunemill.database.history import StopReason
from tunemill.kernels.tasks import Alternative
from tunemill.tune.in_model import ALTERNATIVES_SECONDS
from tunemill.tune.plan import Allowance
from tunemill.tune.search import TaskSearch

# Retiming takes this many times `repeat` samples of each finalist.
_RETIMING_REPEATS = 3
# A task stops at this share of the peak, once this many trials in a row have gained nothing.
_NEAR_PEAK = 0.92
_PATIENCE_NEAR_PEAK = 4
# After n trials, about this part of a task's time, over n, is still to be gained.
# Three minutes of tuning gain about 3% on most models, and over 10% on a few.
_GAIN_OF_ALL_TRIALS = 0.04
# And this part from a method that has had no trial yet.
_GAIN_OF_A_METHOD = 0.05
# An alternative that is this much slower than the default gets 1/e as many trials.
_ALTERNATIVE_GAP = 0.05
# Estimates, for the time that is set aside before it is spent.
_FIRST_TRIAL_SECONDS = 0.5
_CHECK_SECONDS = 0.015
_RUNS_IN_MODEL = 24  # the fewest that timing the finalists and the alternatives takes
# A step that has begun may overrun `minutes` by this share.
_GRACE = 0.1


class Budget:
    def __init__(
        self,
        searches: Sequence[TaskSearch],
        allowances: Mapping[str, Allowance],
        settings: TuningConfig,
        measure_peak: Callable[[str], float] | None,
        alternatives: Sequence[Alternative] = (),
    ) -> None:
        self.searches = searches
        self.by_model = {model: [s for s in searches if model in s.calls] for model in allowances}
        by_id = {search.task.id: search for search in searches}
        self._sides: dict[TaskSearch, list[list[list[TaskSearch]]]] = defaultdict(list)
        """For an optional task: the default's searches and the other's, in each alternative."""
        for each in (each for each in alternatives if by_id.keys() >= set(each.tasks)):
            sides = [[by_id[id] for id in side] for side in (each.default, each.other)]
            for search in (search for search in sides[1] if search.is_optional):
                self._sides[search].append(sides)
        self._compared = [[by_id[id] for id in x.tasks if id in by_id] for x in alternatives]
        """The searches of each alternative."""
        self._allowances = allowances
        self._settings = settings
        self._measure_peak = measure_peak
        self._peak_gflops = {
            precision: measure_peak(precision) if measure_peak else math.inf
            for precision in sorted({search.task.precision for search in searches})
        }
        self._peak_checked_for: set[TaskSearch] = set()

    def check_peak(self) -> None:
        """Measures the peak again for each search that has come near it. One measurement in a
        slow moment would end searches far below the true peak. No build may be running."""
        near = set(filter(self._is_near_peak, self.searches)) - self._peak_checked_for
        if near and self._measure_peak:
            for precision in {search.task.precision for search in near}:
                again = self._measure_peak(precision)
                self._peak_gflops[precision] = max(self._peak_gflops[precision], again)
            self._peak_checked_for |= near

    def next_search(self, max_in_flight: int) -> TaskSearch | None:
        """Every task gets one trial, the costliest first. Then trials follow each task's share of
        its models' time, and a task that has stopped gaining gets fewer."""
        totals = {
            model: sum(self._weight(search) * search.calls[model] for search in searches)
            for model, searches in self.by_model.items()
        }

        def priority(search: TaskSearch) -> tuple[bool, bool, float]:
            calls, is_new = search.calls.items(), search.count == 0
            share = sum(self._weight(search) * count / totals[model] for model, count in calls)
            share /= 1 + search.count + search.trials_since_gain
            return is_new, is_new and not search.is_optional, share

        running = [search for search, stop in self.stops().items() if stop is None]
        ready = [search for search in running if len(search.in_flight) < max_in_flight]
        return max(ready, key=priority, default=None)

    def _weight(self, search: TaskSearch) -> float:
        """The task's latency, or less the further its alternative lies behind the default."""
        ratios = (
            sum(each.latency_us for each in other) / sum(each.latency_us for each in default)
            for default, other in self._sides.get(search, ())
        )
        behind = max(min(ratios, default=1) - 1, 0)
        return search.latency_us * math.exp(-min(behind, 1) / _ALTERNATIVE_GAP)

    def stops(self) -> dict[TaskSearch, StopReason | None]:
        """Why each search is over, or None if it goes on."""
        spent = {model: self._spent_limit(model) for model in self.by_model}
        return {search: search.own_stop() or self._limit(search, spent) for search in self.searches}

    def timeout(self, search: TaskSearch, wanted: float) -> float:
        """How long one step of a task may take before it would overrun `minutes`."""
        if len(search.trials) < search.min_trials:
            return wanted
        return min(wanted, max(self._seconds_left(search, _GRACE), 1.0))

    def retiming_rounds(self, search: TaskSearch, finalists: int) -> int:
        """Retiming is shortened when it has nothing to decide, or `minutes` is overrun."""
        is_late = self._seconds_left(search, _GRACE / 2) < 0
        return self._settings.repeat * (1 if finalists == 1 or is_late else _RETIMING_REPEATS)

    def seconds_spent(self, model: str) -> float:
        return sum(search.seconds / len(search.calls) for search in self.by_model[model])

    def _seconds_left(self, search: TaskSearch, grace: float) -> float:
        left = math.inf
        for model in search.calls:
            if (allowed := self._allowances[model].seconds) is not None:
                left = min(left, allowed * (1 + grace) - self.seconds_spent(model))
        return left * len(search.calls)

    def _limit(
        self, search: TaskSearch, spent: Mapping[str, StopReason | None]
    ) -> StopReason | None:
        if search.count < search.min_trials:
            return None
        if search.count >= self._settings.trials_per_task:
            return "trials_per_task"
        if self._is_near_peak(search):
            return "near_peak"
        stops = [spent.get(model) for model in search.calls]
        if all(stop == "least_gain" for stop in stops):  # unlike a cap, which binds on its own
            return "least_gain"
        return next((stop for stop in stops if stop not in (None, "least_gain")), None)

    def _spent_limit(self, model: str) -> StopReason | None:
        searches, allowance = self.by_model[model], self._allowances[model]
        if sum(search.count for search in searches) >= allowance.trials:
            return "trials"
        if allowance.seconds is not None:
            reserved = sum(self._reserved_seconds(each) / len(each.calls) for each in searches)
            if any(all(s.count for s in own) for own in self._compared if own[0] in searches):
                one_run = sum(s.latency_us * s.calls[model] for s in searches if s.best) / 1e6
                reserved += max(ALTERNATIVES_SECONDS, _RUNS_IN_MODEL * one_run)
            if self.seconds_spent(model) + reserved >= allowance.seconds:
                return "minutes"
        return "least_gain" if self._expected_gain(model) < self._settings.least_gain else None

    def _expected_gain(self, model: str) -> float:
        """The part of these tasks' time in the model that endless trials would still save. Trials
        since a task's last gain count twice. TVM's own spaces have no default to start from."""
        total = gain = 0.0
        for search in self.by_model[model]:
            time = self._weight(search) * search.calls[model]
            total += time
            if not search.task.has_design_space:
                return math.inf
            if search.own_stop() is None and not self._is_near_peak(search):
                gain += time * _GAIN_OF_ALL_TRIALS / max(search.count + search.trials_since_gain, 1)
                gain += time * _GAIN_OF_A_METHOD * search.has_untried_method
        return gain / total

    def _reserved_seconds(self, search: TaskSearch) -> float:
        """The time that a task will still need for its unmeasured candidates and its retiming."""
        recent = [trial.seconds for trial in search.trials[1:][-8:]]
        seconds = len(search.in_flight) * statistics.median(recent or [_FIRST_TRIAL_SECONDS])
        if search.best is not None:
            settings, latency = self._settings, search.latency_us / 1e6
            calls = max(settings.number, math.ceil(settings.min_repeat_ms / 1e3 / latency))
            per_finalist = _RETIMING_REPEATS * settings.repeat * calls * latency + _CHECK_SECONDS
            seconds += min(len(search.trials), 5) * per_finalist
        return seconds

    def _is_near_peak(self, search: TaskSearch) -> bool:
        if search.best is None or search.task.can_beat_peak:
            return False
        share = (
            search.task.flops / search.latency_us / 1e3 / self._peak_gflops[search.task.precision]
        )
        # Each variant's first trial is its default, which searches no knob.
        searched = min(search.trials_since_gain, len(search.trials) - len(search.task.variants))
        return searched >= _PATIENCE_NEAR_PEAK and share >= _NEAR_PEAK
