import subprocess
import sys
import time

import numpy as np
import pytest
import tvm

from tunemill.config.tuning import TuningConfig
from tunemill.timing.kernel_timers import ColdWeightTimer, WeightRing
from tunemill.tune.timer import check_numbers
from tunemill.tune.workers import CandidateError


def calls_in_one_sample(pause=0.0, **settings):
    calls = []

    def kernel(*arguments):
        calls.append(arguments)
        time.sleep(pause)

    arguments = [tvm.runtime.tensor(np.ones((4, 25), np.float32)) for _ in range(2)]
    clock = ColdWeightTimer(
        {"main": kernel}, arguments, [1], WeightRing(4096), TuningConfig(**settings)
    )
    return clock.sample(), calls


def test_number_sets_the_calls_in_a_sample():
    assert len(calls_in_one_sample(number=70, min_repeat_ms=0)[1]) == 70


def test_min_repeat_ms_lengthens_a_sample():
    started = time.perf_counter()
    calls_in_one_sample(pause=0.001, number=1, min_repeat_ms=50)
    assert time.perf_counter() - started >= 0.05


def test_each_call_gets_other_weights_and_the_same_activations():
    _, calls = calls_in_one_sample(number=12, min_repeat_ms=0)
    assert len({activation.data_ptr() for activation, _ in calls}) == 1
    addresses = [weight.data_ptr() for _, weight in calls]
    assert len(set(addresses)) == 9
    assert addresses[9:] == addresses[:3]
    assert all(address % 64 == 0 for address in addresses)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.0, 2.01], [1.0, 2.0]),
        ([1.0, np.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, np.nan]),
        ([1.0, np.inf], [1.0, -np.inf]),
        ([0.0, 0.0], [1e-9, 2e-9]),
        ([10**6, 2], [10**6, 3]),
    ],
)
def test_wrong_numbers_are_noticed(actual, expected):
    kind = np.int64 if isinstance(expected[0], int) else np.float32
    with pytest.raises(CandidateError):
        check_numbers(np.array(actual, kind), np.array(expected, kind))


def test_rounding_and_matching_infinities_pass():
    expected = np.array([1.0, 1e-7, -np.inf, np.nan], np.float32)
    assert check_numbers(expected + np.float32(1e-6), expected) is None


def test_a_search_loads_neither_torch_nor_other_targets_intrinsics():
    program = """
import sys
from tunemill.support.quick_import import import_tvm_without_torch
import_tvm_without_torch()
import tvm
import tunemill.tune.stage
from tunemill.database.intrinsics import load_intrinsics
load_intrinsics(tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu"}))
print(*[name for name in sys.modules if "tensor_intrin." in name or name == "torch"])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["tvm.s_tir.tensor_intrin.x86"]
