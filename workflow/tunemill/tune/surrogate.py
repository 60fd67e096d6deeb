"""The cost model of the guided search: a Gaussian process over a design space's knobs.

A space has hundreds of points and gets tens of trials, too few to train trees on. Here schedules
that share most of their knobs are expected to take about the same time, and the next one to try
is the one that could plausibly be the fastest.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Point = tuple[int, ...]
"""The index of a value for each knob."""

# Times are logarithms, relative to the best so far.
_EXPECTED = 0.12
_SPREAD = 0.12
_NOISE = 0.025
_WORST = 0.5
_OPTIMISM = 1.0
_ONE_KNOB_APART = 0.35
_MOST_POINTS = 2048
_MOST_OBSERVATIONS = 256


class Surrogate:
    def __init__(self, knobs: Mapping[str, Sequence[Any]], seed: int) -> None:
        self._sizes = [len(values) for values in knobs.values()]
        self._distances = [_value_distances(values) for values in knobs.values()]
        self._random = np.random.default_rng(seed)
        self.taken: set[Point] = set()
        self._times: dict[Point, float] = {}

    def observe(self, point: Point, time: float | None) -> None:
        """None is a failure."""
        self.taken.add(point)
        self._times[point] = math.log(time) if time else math.inf

    def suggest(self) -> Point | None:
        """The most promising point that is not taken yet, or None when all are."""
        points = self._open_points()
        if not points:
            return None
        known = sorted(self.taken, key=lambda point: (self._times.get(point, -math.inf), point))
        known = known[:_MOST_OBSERVATIONS]
        mean, deviation = self._predict(known, points)
        ties = self._random.uniform(0, 1e-3, len(points))
        return points[int(np.argmin(mean - _OPTIMISM * deviation + ties))]

    def _predict(self, known: list[Point], points: list[Point]) -> tuple[np.ndarray, np.ndarray]:
        if not known:
            return np.zeros(len(points)), np.zeros(len(points))
        best = min((time for time in self._times.values() if time < math.inf), default=0.0)
        # A point that is still being measured counts as ordinary, which spreads a round's picks.
        times = [min(self._times.get(point, best + _EXPECTED) - best, _WORST) for point in known]
        covariance = self._covariance(known, known) + _NOISE**2 * np.eye(len(known))
        cross = self._covariance(known, points)
        influence = np.linalg.solve(covariance, cross)
        mean = _EXPECTED + (np.array(times) - _EXPECTED) @ influence
        variance = _SPREAD**2 - np.sum(cross * influence, axis=0)
        return mean, np.sqrt(np.maximum(variance, 0))

    def _covariance(self, rows: list[Point], columns: list[Point]) -> np.ndarray:
        left, right = np.array(rows), np.array(columns)
        distance = np.zeros((len(rows), len(columns)))
        for knob, table in enumerate(self._distances):
            distance += table[np.ix_(left[:, knob], right[:, knob])]
        return _SPREAD**2 * np.exp(-_ONE_KNOB_APART * distance)

    def _open_points(self) -> list[Point]:
        """Every open point of a small space; of a large one, a sample and the best's neighbours."""
        if math.prod(self._sizes) - len(self.taken) <= _MOST_POINTS:
            points = set(itertools.product(*map(range, self._sizes)))
        else:
            drawn = self._random.integers(self._sizes, size=(_MOST_POINTS, len(self._sizes)))
            points = set(map(tuple, drawn.tolist()))
            for best in sorted(self._times, key=self._times.__getitem__)[:3]:
                for knob, size in enumerate(self._sizes):
                    points.update((*best[:knob], value, *best[knob + 1 :]) for value in range(size))
        return sorted(points - self.taken)


def _value_distances(values: Sequence[Any]) -> np.ndarray:
    """Sizes are the nearer the closer their ratio is to one. Other values are all one apart."""
    if all(type(value) is int and value > 0 for value in values):
        logarithms = np.log2(np.array(values, float))
        ratios = np.abs(logarithms[:, None] - logarithms[None, :])
        return 0.3 * (ratios > 0) + 0.7 * np.minimum(ratios / 2, 1)
    return 1 - np.eye(len(values))
