import dataclasses
import itertools
import json
import random
from collections import OrderedDict, namedtuple

import numpy as np
import pytest

from tunemill.bundle.nesting import Tree, builder, describe, flattener
from tunemill.bundle.structure import Parameter, Signature, TensorInfo
from tunemill.errors import TunemillError
from tunemill.support.records import Value

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Doubled:
    value: object

    def __post_init__(self):
        self.value = [self.value, self.value]


def nested(rng, depth):
    if depth == 0:
        return rng.choice([np.array([rng.random()]), None, 1, 1.0, True, "1", float("inf")])
    first, second = (nested(rng, rng.randrange(depth)) for _ in range(2))
    containers = [
        (first, second),
        [first],
        {"b": first, 0: second},
        OrderedDict(b=first, a=second),
        Pair(first, second),
        Doubled(first),
        (),
    ]
    return rng.choice(containers)


class Stored(Value):
    tree: Tree


def rebuilt(value):
    tree = Tree.from_json(json.loads(Stored(tree=describe(value, "x")).model_dump_json())["tree"])
    return builder(tree, itertools.count())(flattener(tree, "x")(value))


@pytest.mark.parametrize("seed", range(50))
def test_any_nesting_survives_json(seed):
    value = nested(random.Random(seed), depth=4)
    assert repr(rebuilt(value)) == repr(value)


def test_classes_that_cannot_be_found_get_stand_ins():
    @dataclasses.dataclass
    class Scores:
        logits: object

    @dataclasses.dataclass
    class Output(OrderedDict):
        loss: object
        logits: object

    array = np.ones(2)
    scores, output = rebuilt((Scores(array), Output(None, array)))
    assert dataclasses.is_dataclass(scores) and scores.logits is array
    assert output.logits is output["logits"] is output[0] is array
    assert output.loss is None and list(output) == ["logits"]


def test_other_objects_are_refused_by_name():
    with pytest.raises(TunemillError, match=r"x\['cache'\] is a set"):
        describe({"cache": set()}, "x")


IDS, MASK = np.array([[5, 6]]), np.array([[1, 0]])
TENSOR = Tree(kind="tensor")
SIGNATURE = Signature(
    parameters=(
        Parameter(name="ids", tree=TENSOR, by_keyword=False),
        Parameter(name="mask", tree=TENSOR, by_keyword=True, optional=True, fill=1),
        Parameter(name="scale", tree=describe(2, "scale"), by_keyword=True, optional=True),
    ),
    returns=TENSOR,
    inputs=tuple(TensorInfo(name=name, shape=(1, 2), dtype="int64") for name in ("ids", "mask")),
    outputs=(),
)


def test_inputs_bind_by_position_or_name():
    for tensors in (
        SIGNATURE.bind((IDS, MASK, 2), {}),
        SIGNATURE.bind((), {"mask": MASK, "ids": IDS}),
    ):
        assert tensors[0] is IDS and tensors[1] is MASK
    assert SIGNATURE.bind((IDS,), {})[1].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"mask": MASK}, "ids is missing"),
        ((IDS,), {"ids": IDS}, "given twice"),
        ((IDS,), {"masks": MASK}, "no input masks"),
        ((IDS, MASK, 2, 3), {}, "4 inputs"),
        ((IDS,), {"scale": 3}, "scale must be 2"),
        (([5, 6],), {}, "ids must be a tensor"),
    ],
)
def test_bad_call_names_the_input(args, kwargs, message):
    with pytest.raises(TunemillError, match=message):
        SIGNATURE.bind(args, kwargs)
