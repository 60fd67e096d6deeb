"""The `guided` strategy: what won in similar tasks, then Bayesian optimization over the knobs.

A space has hundreds of points and gets tens of trials, too few to train trees on. So the surrogate
is a Gaussian process, in which schedules that share most of their knobs take about the same time.
The next point is the one with the lowest confidence bound.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunemill.tune.space import Choice, Space

Point = tuple[int, ...]
"""The index of a value for each knob."""

# The surrogate predicts the logarithm of a latency over the best so far.
_PRIOR_MEAN = 0.12
_PRIOR_DEVIATION = 0.12
_NOISE = 0.025
_MAX_SLOWDOWN = 0.5
_DECAY_PER_KNOB = 0.35
_MAX_POINTS = 2048
_MAX_OBSERVATIONS = 256
_MAX_HINTS = 3


class GuidedSearch:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._sizes = [len(values) for values in space.knobs.values()]
        self._distances = [_value_distances(values) for values in space.knobs.values()]
        self._random = np.random.default_rng(space.seed)
        self._taken = {space.indices(space.default)}
        self._times: dict[Point, float] = {}

    def propose(self) -> Choice | None:
        hinted = map(self._space.indices, self._space.hints()[:_MAX_HINTS])
        point = next((each for each in hinted if each not in self._taken), None) or self._suggest()
        if point is None:
            return None
        self._taken.add(point)
        return self._space.choice_at(point)

    def observe(self, proposal: Choice, latency_us: float | None) -> None:
        point = self._space.indices(proposal)
        self._taken.add(point)
        self._times[point] = math.log(latency_us) if latency_us else math.inf

    def _suggest(self) -> Point | None:
        points = self._open_points()
        if not points:
            return None
        known = sorted(self._taken, key=lambda point: (self._times.get(point, -math.inf), point))
        mean, deviation = self._predict(known[:_MAX_OBSERVATIONS], points)
        tie_breaks = self._random.uniform(0, 1e-3, len(points))
        return points[int(np.argmin(mean - deviation + tie_breaks))]

    def _predict(self, known: list[Point], points: list[Point]) -> tuple[np.ndarray, np.ndarray]:
        best = min((time for time in self._times.values() if time < math.inf), default=0.0)
        # A point with no result yet counts as average, so one round's points are not all alike.
        times = np.array([self._times.get(point, best + _PRIOR_MEAN) - best for point in known])
        covariance = self._covariance(known, known) + _NOISE**2 * np.eye(len(known))
        cross = self._covariance(known, points)
        influence = np.linalg.solve(covariance, cross)
        mean = _PRIOR_MEAN + (np.minimum(times, _MAX_SLOWDOWN) - _PRIOR_MEAN) @ influence
        variance = _PRIOR_DEVIATION**2 - np.sum(cross * influence, axis=0)
        return mean, np.sqrt(np.maximum(variance, 0))

    def _covariance(self, rows: list[Point], columns: list[Point]) -> np.ndarray:
        left, right = np.array(rows), np.array(columns)
        distance = np.zeros((len(rows), len(columns)))
        for knob, table in enumerate(self._distances):
            distance += table[np.ix_(left[:, knob], right[:, knob])]
        return _PRIOR_DEVIATION**2 * np.exp(-_DECAY_PER_KNOB * distance)

    def _open_points(self) -> list[Point]:
        """All untried points of a small space. In a large one, a sample and the best points'
        neighbours."""
        if math.prod(self._sizes) - len(self._taken) <= _MAX_POINTS:
            points = set(itertools.product(*map(range, self._sizes)))
        else:
            drawn = self._random.integers(self._sizes, size=(_MAX_POINTS, len(self._sizes)))
            points = set(map(tuple, drawn.tolist()))
            for best in sorted(self._times, key=self._times.__getitem__)[:3]:
                for knob, size in enumerate(self._sizes):
                    points.update((*best[:knob], value, *best[knob + 1 :]) for value in range(size))
        return sorted(points - self._taken)


def _value_distances(values: Sequence[Any]) -> np.ndarray:
    """The distance between two sizes grows with their ratio. Other values are all 1 apart."""
    if all(type(value) is int and value > 0 for value in values):
        logarithms = np.log2(np.array(values, float))
        ratios = np.abs(logarithms[:, None] - logarithms[None, :])
        return 0.3 * (ratios > 0) + 0.7 * np.minimum(ratios / 2, 1)
    return 1 - np.eye(len(values))
