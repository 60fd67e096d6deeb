"""Whether a mix keeps the quality, with a margin, so that the gate's other examples agree."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tunemill.bundle.structure import Signature
from tunemill.config.quality import QualityConfig
from tunemill.examples.quality import Comparison, measure_quality
from tunemill.examples.store import Example, Examples
from tunemill.examples.user_metric import Run

_SHARE = 0.9
"""Of the loss that `keep` allows. The rest is for the clipping of unseen values, and for tuned
schedules, which round differently."""
_MAGNIFICATION = 4


class Judgement(NamedTuple):
    quality: float
    is_enough: bool


Judge = Callable[[Run], Judgement]


def by_own_metric(examples: Examples, quality: QualityConfig, run: Run) -> Judgement:
    """The gate calls the same function, so there is no sampling error to allow for."""
    kept = measure_quality(run, examples, "calibration", quality)
    return Judgement(kept, 1 - kept <= _SHARE * (1 - quality.keep))


def by_examples(
    signature: Signature, calls: Sequence[Example], quality: QualityConfig, run: Run
) -> Judgement:
    found, magnified = (Comparison(signature, quality.metric) for _ in range(2))
    top = found.top_classes
    counts_flips = top and calls[0].labels is None and found.outputs[top.output].is_float
    for call in calls:
        if found.of(run, [call]).fault:
            return Judgement(0.0, False)
        if counts_flips and found.last:
            magnified.of(_with_larger_errors(found.last[1], call), [call])
    allowed, loss, samples = 1 - quality.keep, 1 - found.quality, float(found.examples)
    if counts_flips and top:
        # Too few classes flip to count. Larger errors flip proportionally more of them.
        loss = max(loss, (1 - magnified.quality) / _MAGNIFICATION)
        samples = max(2 * allowed * top.float32_right, 1)
    # About two standard errors of the difference between two sets of this size.
    return Judgement(found.quality, loss * (1 + 2 / math.sqrt(samples)) <= _SHARE * allowed)


def _with_larger_errors(actual: Sequence[np.ndarray], call: Example) -> Run:
    def magnify(got: np.ndarray, want: np.ndarray) -> np.ndarray:
        if "float" not in got.dtype.name:
            return got
        with np.errstate(all="ignore"):
            larger = (got + (_MAGNIFICATION - 1) * (got - want)).astype(got.dtype)
        return np.where(np.isfinite(larger), larger, got)

    return lambda _: list(map(magnify, actual, call.outputs))
