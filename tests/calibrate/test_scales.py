import numpy as np

from tunemill.calibrate.scales import Reader, choose_scales
from tunemill.calibrate.statistics import ChannelStatistics

CHANNELS = 64


def chosen(calls, weight):
    seen = ChannelStatistics(CHANNELS)
    for values in calls:
        seen.add(values.astype("float32"))
    reader = Reader(seen, weight[None], np.arange(CHANNELS)[None], limit=127)
    return choose_scales(seen, [reader]).arrays()


def output_error(x, weight, low, high):
    """Of the product in int8, with the channels' scales folded into the weights."""
    step = np.maximum((high - low) / 255, 1e-20)
    rounded = np.rint(np.clip(x, low, high) / step)
    folded = weight * step[:, None]
    unit = np.abs(folded).max(0) / 127
    error = rounded @ (np.rint(folded / unit) * unit) - x @ weight
    return np.linalg.norm(error) / np.linalg.norm(x @ weight)


def test_an_outlier_channel_does_not_coarsen_the_others():
    random = np.random.default_rng(0)
    sizes = np.r_[100, np.ones(CHANNELS - 1)]
    weight = random.standard_normal((CHANNELS, 32)) / sizes[:, None]
    *calls, unseen = random.standard_normal((17, 32, CHANNELS)) * sizes
    low, high, _ = chosen(calls, weight)
    per_tensor = np.full(CHANNELS, low.min()), np.full(CHANNELS, high.max())
    assert output_error(unseen, weight, low, high) < 0.02
    assert output_error(unseen, weight, *per_tensor) > 0.2


def test_channels_that_seldom_fire_are_not_clipped_on_other_data():
    random = np.random.default_rng(1)
    weight = random.standard_normal((CHANNELS, 32))
    fires = random.random((72, 1, CHANNELS)) < 0.1
    values = np.abs(random.standard_normal((72, 16, CHANNELS))) * fires
    calls, unseen = values[:8], values[8:].reshape(-1, CHANNELS)
    observed = calls.max((0, 1))
    low, high, _ = chosen(calls, weight)
    assert (observed == 0).any() and high.min() > observed.max() / 2
    assert not low.any()
    assert output_error(unseen, weight, low, high) < 0.03
    assert output_error(unseen, weight, low, observed) > 0.3


def test_values_that_are_not_finite_are_ignored():
    random = np.random.default_rng(2)
    calls = random.standard_normal((4, 8, CHANNELS))
    calls[0, 0, :3] = np.nan, np.inf, -np.inf
    low, high, mean = chosen(calls, random.standard_normal((CHANNELS, 8)))
    assert np.all((low > -8) & (low < 0) & (high > 0) & (high < 8) & (np.abs(mean) < 1))


def test_a_tensor_of_zeros_has_finite_scales():
    assert not np.any(chosen(np.zeros((3, 8, CHANNELS)), np.ones((CHANNELS, 8))))
