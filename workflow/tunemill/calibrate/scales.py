"""Chooses the range that each channel of an int8 tensor spans.

A channel's own observed range rounds it most finely, but clips unseen data, and its scale is
folded into the weights, whose rounding it then changes. So narrow channels are widened. How far
is chosen for each tensor, by an estimate of the error in the outputs of the layers that read it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunemill.calibrate.statistics import ChannelStatistics
from tunemill.extract.calibration import Scales

_STEPS = 255
_SAMPLED_COLUMNS = 64
_CLIPPED_TOGETHER = 4
"""Only a call's furthest value is known. It stands for about this many that would be clipped."""
_TINY = 1e-30


@dataclass(frozen=True)
class _Widening:
    quantile: float
    """Each channel reaches at least as far as this share of the channels."""
    weighted: bool
    """Whether channels are compared by their values times their weights, or by their values."""
    headroom: float

    def apply(self, reach: np.ndarray, importance: np.ndarray) -> np.ndarray:
        factor = np.sqrt(importance) if self.weighted else 1
        live = reach.any(0) if reach.any() else slice(None)
        floor = np.quantile((reach * factor)[:, live], self.quantile, axis=1, keepdims=True)
        widest = reach.max(1, keepdims=True)
        return self.headroom * np.maximum(reach, np.minimum(floor / factor, widest))


_WIDENINGS = [
    _Widening(*choice)
    for choice in itertools.product((0.25, 0.5, 0.75, 0.9, 0.98, 1), (False, True), (1, 1.2, 1.5))
]
_AFTER_ONE_CALL = _Widening(quantile=1, weighted=False, headroom=1.5)
"""One call does not show how far another may go."""


class Reader:
    """A layer that multiplies the tensor by `weight[group][k][column]`.

    `channels[group][k]` is the channel that each row meets, and `limit` the largest weight integer.
    """

    def __init__(
        self, seen: ChannelStatistics, weight: np.ndarray, channels: np.ndarray, limit: int
    ) -> None:
        self._channels, self._limit = channels, limit
        self._variance = seen.variance[channels]
        sample = weight[:, :, :: max(weight.shape[2] // _SAMPLED_COLUMNS, 1)]
        self._squares = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0) ** 2
        # Errors count relative to each output's own spread, as a norm may follow and scale it.
        spread = np.einsum("gkj,gk->gj", self._squares, self._variance)
        self._squares /= (spread + 0.1 * spread.mean() + _TINY)[:, None] * spread.size
        self.importance = np.bincount(
            channels.ravel(), self._squares.sum(2).ravel(), len(seen.mean)
        )
        """For each channel, the squared error in the outputs from an error of 1 in it."""

    def weight_error(self, steps: np.ndarray) -> float:
        """The bias makes up for each channel's mean, so only its variance meets this error."""
        folded = steps[self._channels] ** 2
        column_steps = (self._squares * folded[..., None]).max(1) / self._limit**2
        return float(column_steps.sum(1) @ (self._variance / folded).sum(1)) / 12


def choose_scales(seen: ChannelStatistics, readers: Sequence[Reader]) -> Scales:
    # The tensor's own error counts too, since a residual sum may read the same integers.
    own = 1 / (seen.variance.sum() + _TINY)
    importance = np.sum([reader.importance for reader in readers], 0) + own

    def error(widening: _Widening) -> float:
        steps = np.maximum(widening.apply(seen.reach, importance).sum(0) / _STEPS, _TINY)
        # What each channel's furthest call would have lost, had it not been among the examples.
        clipped = np.maximum(seen.reach - widening.apply(seen.second_reach, importance), 0)
        clipping = _CLIPPED_TOGETHER * (clipped**2).sum(0) / seen.count
        weights = sum(reader.weight_error(steps) for reader in readers)
        return importance @ (steps**2 / 12 + clipping) + weights

    best = min(_WIDENINGS, key=error) if seen.calls > 1 else _AFTER_ONE_CALL
    below, above = np.minimum(best.apply(seen.reach, importance), np.finfo(np.float32).max)
    return Scales.of(-below, above, seen.mean)
