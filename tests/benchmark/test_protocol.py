"""The rotation and its statistics, on timings that the tests make up."""

from collections import Counter

import numpy as np
import pytest
from pydantic import ValidationError

from tunemill.benchmark import statistics
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.timing.rotation import MOST_CALLS_PER_BLOCK, plan_rounds, rotate


def blocks_around(generator, latency, spells):
    """Each block has a level of its own, as on a shared machine, and its calls scatter little."""
    levels = latency * spells * generator.lognormal(0, 0.05, len(spells))
    return [level * generator.lognormal(0, 0.01, 20) for level in levels]


@pytest.mark.parametrize("rounds", [6, 24])
def test_intervals_hold_the_true_ratio_19_times_in_20(rounds):
    generator = np.random.default_rng(rounds)
    held = 0
    for _ in range(150):
        spells = generator.lognormal(0, 0.1, rounds)
        found = statistics.ratio(
            blocks_around(generator, 3, spells), blocks_around(generator, 2, spells)
        )
        held += found.low <= 1.5 <= found.high
        assert (found.p_value < 0.05) == (found.low > 1 or found.high < 1)
    assert held >= 138


def test_a_slow_spell_that_both_runners_share_does_not_hide_their_difference():
    spells = np.linspace(1, 2, 24)
    found = statistics.ratio([[1.05 * s] * 5 for s in spells], [[s] * 5 for s in spells])
    assert found.value == pytest.approx(1.05)
    assert found.low > 1.04


def test_more_calls_in_a_block_are_not_more_evidence():
    first, second = [[10.0], [12.0], [9.0], [11.0]], [[10.5], [9.0], [11.0], [10.0]]
    longer = statistics.ratio([b * 500 for b in first], [b * 500 for b in second])
    assert longer == statistics.ratio(first, second)
    assert longer.p_value > 0.3


def test_one_block_gives_a_ratio_without_an_interval():
    found = statistics.ratio([[4.0]], [[2.0]])
    assert (found.value, found.low, found.high, found.p_value) == (2, None, None, None)


@pytest.mark.parametrize("repeat", [1, 7, 24, 25, 1000])
def test_repeat_is_the_number_of_timed_calls(repeat):
    rounds = plan_rounds({"tvm": 1, "eager": 900}, BenchmarkConfig(repeat=repeat))
    for runner in ("tvm", "eager"):
        counts = [calls[runner] for calls in rounds]
        assert (sum(counts), min(counts) > 0) == (repeat, True)


def test_seconds_are_shared_equally_and_blocks_stay_bounded():
    latency_ms = {"tvm": 5, "eager": 20, "tiny": 0.001}
    rounds = plan_rounds(latency_ms, BenchmarkConfig(seconds=30, blocks=20))
    assert len(rounds) == 20
    for runner in ("tvm", "eager"):
        total_ms = sum(calls[runner] for calls in rounds) * latency_ms[runner]
        assert total_ms == pytest.approx(10_000, rel=0.05)
    assert {calls["tiny"] for calls in rounds} == {MOST_CALLS_PER_BLOCK}


def test_a_slow_model_still_gets_enough_blocks_for_an_interval():
    assert plan_rounds({"tvm": 9000}, BenchmarkConfig()) == [{"tvm": 1}] * 6


def test_every_runner_takes_every_position_equally_often():
    turns = []
    rotate("abc", 12, lambda runner, index: turns.append(runner) or 1.0)
    positions = Counter((runner, turn % 3) for turn, runner in enumerate(turns))
    assert list(positions.values()) == [4] * 9


def test_a_runner_that_fails_midway_leaves_no_samples():
    answers = {"tvm": iter([[1.0]] * 4), "eager": iter([[2.0], None])}
    assert rotate(answers, 4, lambda runner, index: next(answers[runner])) == {"tvm": [[1.0]] * 4}


@pytest.mark.parametrize("executor", ["graph", "relay"])
def test_removed_executors_are_explained(executor):
    with pytest.raises(ValidationError, match=r"removed Relay and the graph executor in 0\.20"):
        BenchmarkConfig(executor=executor)
