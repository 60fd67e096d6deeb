import ml_dtypes
import numpy as np
import pytest

from tunemill.accuracy.cases import Case
from tunemill.accuracy.gate import blind_spot, compare

METRICS = ["auto", "allclose", "cosine"]


def normal(seed, scale=1.0):
    return (np.random.default_rng(seed).normal(size=(4, 50)) * scale).astype(np.float32)


def with_value(array, value):
    changed = array.copy()
    changed[0, 0] = value
    return changed


@pytest.mark.parametrize("seed", range(20))
def test_auto_tells_rounding_from_error_at_any_scale(seed):
    scale = 10.0 ** np.random.default_rng(seed).uniform(-20, 20)
    expected = normal(seed, scale)
    assert compare([expected + normal(99, scale * 1e-6)], [expected]).passed
    assert not compare([with_value(expected, expected[0, 0] + scale * 1e-3)], [expected]).passed
    assert not compare([np.zeros_like(expected)], [expected]).passed


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("actual", "fault"),
    [
        (normal(1), "output 1"),
        (normal(0).reshape(-1), "float32[200]"),
        (normal(0).astype(np.float64), "float64"),
        (with_value(normal(0), np.nan), "NaN"),
        (with_value(normal(0), np.inf), "infinite"),
    ],
)
def test_every_output_is_compared(metric, actual, fault):
    verdict = compare([normal(5), actual], [normal(5), normal(0)], metric=metric)
    assert verdict.status == "fail_accuracy"
    assert fault in verdict.reason


def test_missing_output():
    assert not compare([normal(0)], [normal(0), normal(1)]).passed


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("value", [np.nan, -np.inf, -1e4, -1e9, np.finfo(np.float32).min])
def test_masked_values_must_match_and_hide_nothing(metric, value):
    expected = with_value(normal(0), value)
    assert compare([expected.copy()], [expected], metric=metric).passed
    assert not compare([normal(0)], [expected], metric=metric).passed
    assert not compare([with_value(normal(0) * -0.1, value)], [expected], metric=metric).passed


def test_metrics_differ_as_documented():
    expected = normal(0, scale=10)
    statuses = [
        [compare([actual], [expected], metric=metric).passed for metric in METRICS]
        for actual in (expected + 5e-5, expected + 1e-3, expected + 0.5, expected + 5)
    ]
    assert statuses == [[True] * 3, [True, False, True], [False, False, True], [False] * 3]


@pytest.mark.parametrize("metric", METRICS)
def test_integers_must_be_equal(metric):
    expected = np.array([2**60, 5])
    assert not compare([expected + np.array([1, 0])], [expected], metric=metric).passed


def test_rounding_is_allowed_only_as_far_as_pytorch_shows_it():
    exact = normal(0).astype(np.float64)

    def status(ours, pytorchs):
        actual, expected = normal(0) + normal(1, ours), normal(0) + normal(2, pytorchs)
        return compare([actual], [expected], [exact]).status

    assert status(1e-3, 1e-3) == "pass"
    assert status(1e-2, 1e-3) == "fail_accuracy"
    assert status(0.3, 0.3) == "unchecked"


def test_tolerance_follows_the_dtype():
    exact = normal(0).astype(np.float64)
    assert not compare([exact * (1 + 1e-7)], [exact]).passed
    coarse = exact.astype(ml_dtypes.bfloat16)
    assert compare([(exact * 1.004).astype(coarse.dtype)], [coarse]).passed
    assert not compare([(exact * 1.1).astype(coarse.dtype)], [coarse]).passed


def test_figures():
    verdict = compare([np.array([3.0, 4.0])], [np.array([3.0, 0.0])])
    assert (verdict.max_error, verdict.cosine) == (4.0, pytest.approx(0.6))


@pytest.mark.parametrize(
    ("outputs", "metric", "reason"),
    [
        ([normal(0), normal(1)], "auto", None),
        ([normal(0, 1e-9), normal(1, 1e-9)], "auto", None),
        ([normal(0, 1e-9), normal(1, 1e-9)], "allclose", "zeros would pass"),
        ([normal(0, 0), normal(1, 0)], "cosine", "zeros would pass"),
        ([normal(0), normal(0) + normal(1, 1e-7)], "auto", "same outputs"),
        ([normal(0)], "auto", "same outputs"),
        ([normal(0, np.nan), normal(1, np.nan)], "auto", "no finite number"),
    ],
)
def test_blind_spots(outputs, metric, reason):
    found = blind_spot([Case((), (output,)) for output in outputs], metric)
    assert found is None if reason is None else reason in found
