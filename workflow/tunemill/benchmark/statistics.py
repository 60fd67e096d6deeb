"""From blocks of timings to ratios with intervals.

Calls inside a block share the machine's state of that moment, so they are not independent.
Everything here resamples whole blocks.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr, stdtrit  # scipy.stats.t, without its half second to import

from tunemill.benchmark.measurement import Ratio

Blocks = Sequence[Sequence[float]]

CONFIDENCE = 0.95
_RESAMPLES = 1000
# A block enters the bootstrap as this many of its quantiles: blocks of any length cost the same.
_QUANTILES = 15


def median(blocks: Blocks) -> float:
    return float(np.median(np.concatenate(blocks)))


def block_spread(blocks: Blocks) -> float:
    """The interquartile range of the blocks' medians, as a fraction of their median."""
    low, middle, high = np.percentile([np.median(block) for block in blocks], [25, 50, 75])
    return float((high - low) / middle)


def ratio(numerator: Blocks, denominator: Blocks) -> Ratio:
    """The ratio of two runners' medians. Block `i` of each must be from the same round."""
    value = median(numerator) / median(denominator)
    rounds = min(len(numerator), len(denominator))
    error = log_error([numerator[:rounds], denominator[:rounds]], [1, -1])
    return with_interval(value, error, rounds)


def log_error(runners: Sequence[Blocks], powers: Sequence[float]) -> float:
    """The standard error of the logarithm of a product of powers of the runners' medians.

    The same rounds are drawn for all, so that a slow spell of the machine cancels in a ratio.
    """
    resampled = np.array(powers) @ np.array([_resampled_log_medians(each) for each in runners])
    rounds = len(runners[0])
    # Bessel's correction: the bootstrap treats the sample as the population, and is too narrow.
    return float(np.std(resampled)) * math.sqrt(rounds / max(rounds - 1, 1))


def with_interval(value: float, error: float, blocks: int) -> Ratio:
    """Student's interval around a ratio, from its `log_error`, and the p-value of it being 1."""
    if blocks < 2:
        return Ratio(value=value, low=None, high=None, p_value=None)
    # Two blocks can give errors that overflow `exp`; no interval needs to be wider than this.
    margin = math.exp(min(stdtrit(blocks - 1, (1 + CONFIDENCE) / 2) * error, 50))
    score = abs(math.log(value)) / max(error, 1e-12)
    p_value = float(2 * stdtr(blocks - 1, -score))
    return Ratio(value=value, low=value / margin, high=value * margin, p_value=p_value)


def _resampled_log_medians(blocks: Blocks) -> np.ndarray:
    """A bootstrap. The seed is fixed, so equally long lists get the same draws."""
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    summaries = np.array([np.quantile(block, levels) for block in blocks])
    draws = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    return np.log(np.median(summaries[draws].reshape(_RESAMPLES, -1), axis=1))
