"""The `guided` strategy: what won in similar tasks first, then what the surrogate suggests."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tunemill.tune.knobs import KnobSpace
from tunemill.tune.surrogate import Point, Surrogate

Hints = Callable[[], Iterable[Mapping[str, str]]]
"""Gives the knobs of good schedules of similar tasks, the most similar first."""

_HINTS_CONSIDERED = 3


@derived_object
class GuidedSearch(ms.search_strategy.PySearchStrategy):
    """Yields one candidate at a time, since each result changes what is worth trying next."""

    def __init__(
        self,
        space: KnobSpace,
        earlier: Sequence[tuple[Point, float | None]],
        hints: Hints,
        seed: int,
    ) -> None:
        self._space = space
        self._hints = hints
        self._surrogate = Surrogate(space.knobs, seed)
        self._surrogate.taken.add(space.default)
        for point, time in earlier:
            self._surrogate.observe(point, time)

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        """The space already holds the workload."""

    def pre_tuning(self, *_: Any) -> None:
        """Budgets are kept across tasks, by the caller."""

    def post_tuning(self) -> None:
        """Nothing is held that needs releasing."""

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        point = self._hinted_point() or self._surrogate.suggest()
        if point is None:
            return None
        self._surrogate.taken.add(point)
        return [self._space.candidate(point)]

    def notify_runner_results(
        self, candidates: list[ms.MeasureCandidate], results: list[ms.runner.RunnerResult]
    ) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            time = float(result.run_secs[0]) * 1e6 if result.run_secs else None
            self._surrogate.observe(self._space.point_of(candidate.sch.trace), time)

    def _hinted_point(self) -> Point | None:
        for hint in islice(self._hints(), _HINTS_CONSIDERED):
            point = self._space.nearest_point(hint)
            if point not in self._surrogate.taken:
                return point
        return None
