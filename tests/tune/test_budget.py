"""The budget's decisions, on searches whose timings are chosen rather than measured."""

import math
import random
from collections import Counter

import pytest

from tunemill.backends import spaces


def constant(*_):
    return 10.0


def test_a_model_s_trials_go_to_its_costliest_tasks_first(results, product):
    tasks = [product(), product(depth=256), product(rows=256, depth=512)]
    results.simulate({"net": tasks}, constant, trials=2)
    assert [len(results.trials(task)) for task in tasks] == [0, 1, 1]
    assert results.journal(tasks[0]).history.winner() is None
    assert results.plan({"net": tasks}, trials=2).batches == ()


def test_trials_follow_measured_cost(results, product):
    slow, quick = product(rows=200), product(rows=200, depth=32)
    latency = {slow.id: 900.0, quick.id: 100.0}
    results.simulate({"net": [slow, quick]}, lambda task, *_: latency[task.id], trials=12)
    assert [len(results.trials(task)) for task in (slow, quick)] == pytest.approx([10, 2], abs=1)


def test_a_slow_variant_gets_only_its_default(results, product):
    task = product(rows=200)
    good = task.variants[-1]
    results.simulate({"net": [task]}, lambda *all: 10.0 if all[1] == good else 20.0, trials=9)
    tried = Counter(trial.variant for trial in results.trials(task))
    assert [tried[variant] for variant in task.variants[:-1]] == [1] * (len(task.variants) - 1)


@pytest.mark.parametrize(("models", "trials"), [(["a"], 3), (["a", "b"], 6)])
def test_minutes_are_per_model_and_a_shared_task_splits_its_cost(results, product, models, trials):
    task = product(rows=200)
    results.simulate({name: [task] for name in models}, constant, minutes=0.05)
    assert (results.stop(task), len(results.trials(task))) == ("minutes", trials)


@pytest.mark.parametrize("first_peak", [100, 40], ids=["quiet start", "noisy start"])
@pytest.mark.parametrize(("share", "stop"), [(0.5, "trials"), (0.97, "near_peak")])
def test_a_task_near_the_peak_stops_early(results, product, share, stop, first_peak):
    peaks = iter([first_peak, 100])
    task = product(rows=200)
    latency_us = task.flops / (share * 100e3)
    results.simulate({"net": [task]}, lambda *_: latency_us, lambda _: next(peaks), trials=8)
    assert results.stop(task) == stop
    assert len(results.trials(task)) >= len(task.variants) + 4


def test_tuning_ends_when_little_is_left_to_gain_unless_the_whole_budget_is_asked_for(
    results, product
):
    models = {"net": [task := product(rows=200)]}
    results.simulate(models, constant, least_gain=0.005, trials=12)
    assert (results.stop(task), len(results.trials(task))) == ("least_gain", 5)
    assert results.plan(models, least_gain=0.02, trials=12).batches == ()
    results.simulate(models, constant, least_gain=0, trials=12)
    assert (results.stop(task), len(results.trials(task))) == ("trials", 12)


def test_a_shared_task_is_tuned_while_one_of_its_models_may_gain(results, product):
    shared, large = product(rows=200), product(rows=200, depth=32)
    latencies = iter(100 * 0.9**n for n in range(99))
    models = {"alone": [shared], "both": [shared, large]}
    results.simulate(
        models, lambda task, *_: 1e6 if task.id == large.id else next(latencies), least_gain=0.005
    )
    assert (results.stop(shared), len(results.trials(shared))) == ("least_gain", 9)


def test_a_task_that_keeps_gaining_is_tuned_for_longer(results, product):
    latencies, task = iter(100 * 0.9**n for n in range(99)), product(rows=200)
    results.simulate({"net": [task]}, lambda *_: next(latencies), least_gain=0.005)
    assert (results.stop(task), len(results.trials(task))) == ("least_gain", 9)


def test_a_small_space_is_exhausted_and_then_never_planned_again(results, product):
    task = product(rows=2, columns=4)
    space = spaces.design_space(task, task.variants[0], results.target)
    results.simulate({"net": [task]}, constant, trials_per_task=500)
    assert 1 <= len(results.trials(task)) <= math.prod(map(len, space.knobs.values()))
    assert results.stop(task) == "exhausted"
    assert results.plan({"net": [task]}, trials_per_task=5000).batches == ()


@pytest.mark.parametrize("seed", range(4))
def test_a_search_killed_anywhere_spends_exactly_its_budget_on_distinct_kernels(
    results, product, seed
):
    draw = random.Random(seed)
    tasks = [product(rows=200, depth=depth) for depth in (16, 32)]
    limits = {"trials": draw.randint(2, 9), "trials_per_task": draw.randint(1, 5), "seed": seed}
    limits["strategy"] = draw.choice(["guided", "replay-trace", "replay-func"])
    for kill_after in (draw.randint(0, 3), draw.randint(0, 3), None):
        results.simulate({"net": tasks}, lambda *_: draw.uniform(5, 9), None, kill_after, **limits)
    trials = [trial for task in tasks for trial in results.trials(task)]
    assert len(trials) == min(limits["trials"], 2 * limits["trials_per_task"])
    assert len({trial.code for trial in trials}) == len(trials)
    assert max(len(results.trials(task)) for task in tasks) <= limits["trials_per_task"]
    assert results.plan({"net": tasks}, **limits).batches == ()
