"""The guided search and MetaSchedule's strategies, on timings that are chosen and not measured."""

import math
import random

import numpy as np
import pytest
import tvm_ffi
from tvm.s_tir import Schedule

from tunemill.backends import spaces
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.merge import merge_in
from tunemill.tune.job import TuningJob
from tunemill.tune.space import Space, WarmStart
from tunemill.tune.strategies.guided import GuidedSearch
from tunemill.tune.variant import VariantSearch


@pytest.fixture
def one_variant(product):
    def make(depth=16):
        task = product(rows=200, depth=depth)
        return task.model_copy(update={"variants": task.variants[:1]})

    return make


@pytest.fixture
def space_with(product, host_target):
    """A space with any knobs, for a strategy that is asked directly."""
    space = Space(product(), product().variants[0], host_target, 0, WarmStart([]))

    def make(knobs, seed):
        space.knobs, space.seed = knobs, seed
        space.default = space.parse({})
        return space

    return make


@pytest.mark.parametrize("strategy", ["evolutionary", "replay-trace", "replay-func"])
def test_metaschedule_s_strategies_search_our_spaces(results, one_variant, strategy):
    task = one_variant()
    results.simulate({"net": [task]}, lambda *_: 10.0, trials_per_task=3, strategy=strategy)
    results.merge()

    space = spaces.design_space(task, task.variants[0], results.target)
    trials = results.trials(task)
    assert len({trial.code for trial in trials}) == 3
    for trial in trials:
        schedule = Schedule(spaces.workload(task, trial.variant, results.target))
        texts = {name: list(map(str, values)) for name, values in space.knobs.items()}
        space.apply(schedule, {name: texts[name].index(trial.knobs[name]) for name in texts})
        assert f"{tvm_ffi.structural_hash(schedule.mod):x}" == trial.code
    assert Database(results.database).best(task, results.target) is not None


def test_a_resumed_evolutionary_search_trains_on_its_earlier_trials(results, one_variant):
    task = one_variant()
    results.simulate({"net": [task]}, lambda *_: 10.0, trials=3)
    settings = TuningConfig(strategy="evolutionary")
    job = TuningJob(results.target, settings, Database(results.database), cores=1)
    candidate = VariantSearch(task, task.variants[0], results.journal(task), job).propose()
    assert candidate.code not in {trial.code for trial in results.trials(task)}
    assert (job.cost_model.data_size, job.cost_model.booster is not None) == (3, True)


def test_the_seed_and_the_strategy_decide_the_candidates(new_results, one_variant):
    def knobs(name, **settings):
        results = new_results(name)
        results.simulate({"net": [one_variant()]}, lambda *_: 10.0, trials=4, **settings)
        return [trial.knobs for trial in results.trials(one_variant())]

    first = knobs("first", seed=1)
    assert knobs("again", seed=1) == first
    assert knobs("seed", seed=2) != first
    assert knobs("strategy", seed=1, strategy="replay-func") != first


@pytest.mark.parametrize("adaptive", [True, False])
def test_adaptive_training_reaches_the_cost_model(results, adaptive):
    settings = TuningConfig(adaptive_training=adaptive)
    job = TuningJob(results.target, settings, Database(results.database), cores=1)
    assert job.cost_model.adaptive_training is adaptive


def test_what_won_in_a_similar_task_is_tried_right_after_the_default(new_results, one_variant):
    theirs, ours = new_results("theirs", processor="another"), new_results("ours")
    similar, task, latencies = one_variant(16), one_variant(32), iter([9.0, 8.0, 1.0, 7.0])
    theirs.simulate({"net": [similar]}, lambda *_: next(latencies), trials_per_task=4)
    theirs.merge()
    merge_in(ours.database, [theirs.database])
    ours.simulate({"net": [task]}, lambda *_: 1.0, trials_per_task=2, seed=5)
    assert ours.trials(task)[1].knobs == theirs.trials(similar)[2].knobs


def test_the_guided_search_finds_better_schedules_than_chance(space_with):
    knobs = {"rows": (6, 4, 5, 7, 8), "blocks": (1, 2, 4, 8, 16, 32), "order": tuple("abcd")}
    knobs |= {"prefetch": (True, False)}
    guided, chance = [], []
    for seed in range(20):
        draw = random.Random(seed)
        costs = {name: {value: draw.expovariate(10) for value in knobs[name]} for name in knobs}

        def excess(choice, costs=costs):
            return sum(cost[choice[name]] - min(cost.values()) for name, cost in costs.items())

        search, tried = GuidedSearch(space_with(knobs, seed)), []
        for _ in range(20):
            tried.append(search.propose())
            search.observe(tried[-1], (1 + excess(tried[-1])) * draw.gauss(1, 0.02))
        guided.append(min(map(excess, tried)))
        drawn = [{name: draw.choice(knobs[name]) for name in knobs} for _ in range(20)]
        chance.append(min(map(excess, drawn)))
    assert np.mean(guided) < np.mean(chance) / 2


@pytest.mark.parametrize("seed", range(10))
def test_the_guided_search_proposes_every_point_but_the_default_once(space_with, seed):
    """Whichever results fail, and whichever have not arrived."""
    draw = random.Random(seed)
    pools = [(1, 2, 4, 8), (0, 3), tuple("abc"), (True, False), ((1, 2), (2, 1)), (7,)]
    knobs = {f"knob{n}": pool for n, pool in enumerate(draw.sample(pools, draw.randint(0, 4)))}
    space = space_with(knobs, seed)
    search, choices = GuidedSearch(space), [space.default]
    while (choice := search.propose()) is not None:
        assert choice not in choices
        assert space.parse(space.format(choice)) == choice
        choices.append(choice)
        if draw.random() < 0.7:
            search.observe(choice, draw.choice([None, draw.uniform(1, 3)]))
    assert len(choices) == math.prod(map(len, knobs.values()))
