import random

import numpy as np

from tunemill.tune.surrogate import Surrogate


def test_the_surrogate_finds_better_schedules_than_chance():
    knobs = {"rows": (6, 4, 5, 7, 8), "blocks": (1, 2, 4, 8, 16, 32), "order": tuple("abcd")}
    knobs |= {"prefetch": (True, False)}
    guided, chance = [], []
    for seed in range(20):
        draw = random.Random(seed)
        costs = [[draw.expovariate(10) for _ in values] for values in knobs.values()]

        def time_of(point, costs=costs):
            return 1 + sum(
                cost[index] - min(cost) for cost, index in zip(costs, point, strict=True)
            )

        surrogate = Surrogate(knobs, seed)
        for _ in range(20):
            point = surrogate.suggest()
            surrogate.observe(point, time_of(point) * draw.gauss(1, 0.02))
        guided.append(min(map(time_of, surrogate.taken)))
        points = [[draw.randrange(len(values)) for values in knobs.values()] for _ in range(20)]
        chance.append(min(map(time_of, points)))
    assert np.mean(guided) - 1 < (np.mean(chance) - 1) / 2


def test_the_surrogate_visits_every_point_once():
    surrogate = Surrogate({"rows": (1, 2, 3), "order": ("a", "b")}, seed=0)
    points = []
    while (point := surrogate.suggest()) is not None:
        points.append(point)
        surrogate.observe(point, None if len(points) % 2 else 1.0)
    assert len(points) == len(set(points)) == 6
