"""The budget's decisions, on searches whose timings are chosen rather than measured."""

from collections import Counter

import pytest

from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.tune.budget import Budget
from tunemill.tune.contexts import Shared
from tunemill.tune.search import TaskSearch
from tunemill.tune.timer import Timing
from tunemill.tune.warm_start import WarmStart


def simulate(site, models, latency_of, peak_gflops=None, **keys):
    """Spend a plan's budget, at one second a trial."""
    settings = TuningConfig(**keys)
    (batch,) = site.plan(models, **keys).batches
    shared = Shared(site.target, settings, Database(site.database), cores=1)
    searches = [
        TaskSearch(each, site.journal(each.task), WarmStart([]), shared) for each in batch.tasks
    ]
    budget = Budget(searches, batch.allowances, settings, peak_gflops)
    while search := budget.next_search(most_in_flight=1):
        if candidate := search.propose():
            search.charge(1.0)
            timing = Timing([latency_of(search.task, candidate.variant.name)], [])
            search.add_timing(candidate, None, timing, None)
    return budget.stops()


def test_trials_follow_measured_cost(site, product):
    slow, quick = product(rows=200), product(rows=200, depth=32)
    latency = {slow.id: 900.0, quick.id: 100.0}
    simulate(site, {"net": [slow, quick]}, lambda task, _: latency[task.id], trials=12)
    assert [len(site.trials(task)) for task in (slow, quick)] == pytest.approx([10, 2], abs=1)


def test_a_hopeless_variant_gets_only_its_default(site, product):
    task = product(rows=200)
    good = task.variants[-1]
    simulate(site, {"net": [task]}, lambda _, variant: 10.0 if variant == good else 20.0, trials=9)
    tried = Counter(trial.variant for trial in site.trials(task))
    assert [tried[variant] for variant in task.variants[:-1]] == [1] * (len(task.variants) - 1)


@pytest.mark.parametrize(("models", "trials"), [(["a"], 6), (["a", "b"], 12)])
def test_minutes_are_per_model_and_a_shared_task_splits_its_cost(site, product, models, trials):
    task = product(rows=200)
    stops = simulate(site, {name: [task] for name in models}, lambda *_: 10.0, minutes=0.1)
    assert (stops, len(site.trials(task))) == (["minutes"], pytest.approx(trials, abs=1))


@pytest.mark.parametrize(("share", "stop"), [(0.5, "trials"), (0.97, "near_peak")])
def test_a_task_near_the_peak_stops_early(site, product, share, stop):
    task = product(rows=200)
    latency_us = task.flops / (share * 100e3)
    assert simulate(site, {"net": [task]}, lambda *_: latency_us, 100, trials=8) == [stop]
    assert len(site.trials(task)) >= len(task.variants) + 4
