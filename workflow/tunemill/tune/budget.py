"""Spending a batch's trials and time where they gain the most."""

import math
import statistics
from collections.abc import Mapping, Sequence

from tunemill.config.tuning import TuningConfig
from tunemill.database.history import StopReason
from tunemill.tune.plan import Allowance
from tunemill.tune.search import TaskSearch

# The final takes this many times `repeat` samples of each finalist.
_FINAL_LENGTH = 3

_NEAR_PEAK = 0.92
_PATIENCE_NEAR_PEAK = 4
_FIRST_TRIAL_SECONDS = 0.5
_CHECK_SECONDS = 0.015
_GRACE = 0.1


class Budget:
    def __init__(
        self,
        searches: Sequence[TaskSearch],
        allowances: Mapping[str, Allowance],
        settings: TuningConfig,
        peak_gflops: float | None,
    ) -> None:
        self._searches = searches
        self._allowances = allowances
        self._settings = settings
        self._peak_gflops = peak_gflops
        self._by_model = {
            model: [search for search in searches if model in search.calls] for model in allowances
        }
        self._out_of_time: set[TaskSearch] = set()

    def next_search(self, most_in_flight: int) -> TaskSearch | None:
        """The task to try next: each once, the costliest first, and then in proportion to its
        share of its models' time, less the longer it has gone without a gain."""
        totals = {model: self._model_us(model) for model in self._by_model}
        spent = self._spent_models()

        def urgency(search: TaskSearch) -> tuple[bool, float]:
            calls = search.calls.items()
            share = sum(search.latency_us * count / totals[model] for model, count in calls)
            return search.count == 0, share / (1 + search.count + search.trials_since_gain)

        open_searches = [
            search
            for search in self._searches
            if len(search.in_flight) < most_in_flight and self._stop(search, spent) is None
        ]
        return max(open_searches, key=urgency, default=None)

    def stops(self) -> list[StopReason]:
        """Why each search is over, once `next_search` has none left."""
        spent = self._spent_models()
        return [self._stop(search, spent) or "minutes" for search in self._searches]

    def timeout(self, search: TaskSearch, wanted: float) -> float:
        """How long one step of a task may take before it would overrun `minutes`."""
        if len(search.trials) < search.min_trials:
            return wanted
        return min(wanted, max(self._seconds_left(search, 1 + _GRACE), 1.0))

    def final_rounds(self, search: TaskSearch, finalists: int) -> int:
        """The final is cut short when it has nothing to decide, or `minutes` is running over."""
        is_late = self._seconds_left(search, 1 + _GRACE / 2) < 0
        return self._settings.repeat * (1 if finalists == 1 or is_late else _FINAL_LENGTH)

    def run_out_of_time(self, search: TaskSearch) -> None:
        self._out_of_time.add(search)

    def _model_us(self, model: str) -> float:
        """The best time so far of this batch's part of a model."""
        return sum(search.latency_us * search.calls[model] for search in self._by_model[model])

    def _seconds_left(self, search: TaskSearch, stretch: float) -> float:
        left = math.inf
        for model in search.calls:
            allowed = self._allowances[model].seconds
            if allowed is not None:
                used = sum(each.seconds / len(each.calls) for each in self._by_model[model])
                left = min(left, (allowed * stretch - used) * len(search.calls))
        return left

    def _stop(self, search: TaskSearch, spent: Mapping[str, StopReason]) -> StopReason | None:
        if stop := search.own_stop():
            return stop
        if search.count < search.min_trials:
            return None
        if search.count >= self._settings.trials_per_task:
            return "trials_per_task"
        if search in self._out_of_time:
            return "minutes"
        if self._is_near_peak(search):
            return "near_peak"
        return next((spent[model] for model in search.calls if model in spent), None)

    def _spent_models(self) -> dict[str, StopReason]:
        spent: dict[str, StopReason] = {}
        for model, searches in self._by_model.items():
            allowance = self._allowances[model]
            if sum(search.count for search in searches) >= allowance.trials:
                spent[model] = "trials"
            elif allowance.seconds is not None:
                committed = sum(self._committed(each) / len(each.calls) for each in searches)
                if committed >= allowance.seconds:
                    spent[model] = "minutes"
        return spent

    def _committed(self, search: TaskSearch) -> float:
        """The seconds a task has had, and will need for its candidates in hand and its final."""
        seconds = search.seconds
        if search.in_flight:
            recent = [trial.seconds for trial in search.trials[1:][-8:]]
            seconds += len(search.in_flight) * statistics.median(recent or [_FIRST_TRIAL_SECONDS])
        if search.best is not None:
            settings, latency = self._settings, search.latency_us / 1e6
            calls = max(settings.number, math.ceil(settings.min_repeat_ms / 1e3 / latency))
            final = _FINAL_LENGTH * settings.repeat * calls * latency + _CHECK_SECONDS
            seconds += min(len(search.trials), 5) * final
        return seconds

    def _is_near_peak(self, search: TaskSearch) -> bool:
        if self._peak_gflops is None or search.best is None:
            return False
        variants = search.task.variants
        if search.task.can_beat_peak:
            return False
        share = search.task.flops / search.latency_us / 1e3 / self._peak_gflops
        # The first trials are the variants' defaults, which search no knob.
        searched = min(search.trials_since_gain, len(search.trials) - len(variants))
        return searched >= _PATIENCE_NEAR_PEAK and share >= _NEAR_PEAK
