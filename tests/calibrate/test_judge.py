import numpy as np
import pytest

from tunemill.calibrate.judge import by_examples
from tunemill.calibrate.subgraphs import signature_of
from tunemill.config.quality import QualityConfig
from tunemill.examples.store import Example


def judged(metric, noise, count):
    random = np.random.default_rng(3)
    scores = random.standard_normal((count, 1, 200), "float32")
    calls = [Example((row,), (row,)) for row in scores]

    def run(inputs):
        return [inputs[0] + noise * random.standard_normal((1, 200), "float32")]

    return by_examples(signature_of(calls[0], ["x"]), calls, QualityConfig(metric=metric), run)


@pytest.mark.parametrize(("count", "is_enough"), [(4, False), (400, True)])
def test_few_examples_need_a_wider_margin(count, is_enough):
    judgement = judged("cosine", 0.12, count)
    assert judgement.quality > 0.99
    assert judgement.is_enough == is_enough


def test_top_classes_that_hold_by_luck_are_not_enough():
    assert judged("top1", 0.015, 40) == (1, False)
    assert judged("top1", 0.0001, 40) == (1, True)


def test_an_answer_with_nan_is_not_enough():
    assert judged("cosine", np.float32("nan"), 2) == (0, False)
