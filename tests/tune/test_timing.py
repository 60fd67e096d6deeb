import subprocess
import sys
import time
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te, tirx

from tunemill.backends.spaces import task_of
from tunemill.config.tuning import TuningConfig
from tunemill.kernels.access import Access
from tunemill.kernels.generic import Stock
from tunemill.timing.inputs import POSITIVE_REALS, required_range, value_range
from tunemill.timing.kernel_timers import ColdWeightTimer, Evaluator, WeightRing
from tunemill.tune.builder import BuiltKernel, KernelBuilder
from tunemill.tune.timer import Timer, check_numbers
from tunemill.tune.workers import CandidateError


def calls_in_one_sample(pause=0.0, dtype="float32", **settings):
    calls = []

    def kernel(*arguments):
        calls.append(arguments)
        time.sleep(pause)

    array = np.ones((2, 200 // np.dtype(dtype).itemsize), dtype)
    arguments = [tvm.runtime.tensor(array) for _ in range(2)]
    timer = ColdWeightTimer(kernel, arguments, [1], WeightRing(4096), TuningConfig(**settings))
    return timer.sample(), calls


def function_of(compute, dtype):
    """A kernel of two vectors of 16, whose output is `compute(left, right, i)`."""
    left, right = (te.placeholder((16,), dtype, name) for name in ("left", "right"))
    out = te.compute((16,), lambda i: compute(left, right, i))
    return te.create_prim_func([left, right, out])


def test_number_sets_the_calls_in_a_sample():
    assert len(calls_in_one_sample(number=70, min_repeat_ms=0)[1]) == 70


def test_min_repeat_ms_lengthens_a_sample():
    started = time.perf_counter()
    calls_in_one_sample(pause=0.001, number=1, min_repeat_ms=50)
    assert time.perf_counter() - started >= 0.05


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int32", "int8"])
def test_each_call_gets_other_weights_and_the_same_activations(dtype):
    _, calls = calls_in_one_sample(dtype=dtype, number=12, min_repeat_ms=0)
    assert len({activation.data_ptr() for activation, _ in calls}) == 1
    addresses = [weight.data_ptr() for _, weight in calls]
    assert len(set(addresses)) == 9
    assert addresses[9:] == addresses[:3]
    assert all(address % 64 == 0 for address in addresses)
    activation, weight = (tensor.numpy() for tensor in calls[-1])
    assert (weight.shape, weight.dtype) == (activation.shape, activation.dtype)
    if "float" in dtype:
        sizes, limits = np.abs(weight.astype(np.float64)), ml_dtypes.finfo(dtype)
        assert float(limits.smallest_normal) <= sizes.min() <= sizes.max() < 2


def test_with_cpu_flush_every_timed_call_follows_a_flush():
    """The evaluator calls once untimed, and flushes once for each repeat."""
    counter = te.placeholder((1,), "int32")
    count = te.extern(
        (1,), [counter], lambda _, out: tirx.BufferStore(out[0], out[0][0] + 1, [0]), dtype="int32"
    )
    module = tirx.build(te.create_prim_func([counter, count]), target="llvm")
    arguments = [tvm.runtime.tensor(np.zeros(1, np.int32)) for _ in range(2)]
    flushed = Evaluator(number=9, repeat=3, min_repeat_ms=2, cpu_flush=True)
    assert len(flushed.bind(module, tvm.cpu(), arguments)()) == 3
    assert arguments[1].numpy().item() == 1 + 3


@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_a_wrong_integer_kernel_is_caught(dtype, host_target, tmp_path):
    right = function_of(lambda x, y, i: x[i] * y[i], dtype)
    operand = Access(size=16, dtype=dtype, offset=0, axes=(), constant=False)
    kernel = Stock(name="multiply", operands=(operand, operand), source=tvm.ir.save_json(right))
    task = task_of(kernel, host_target)
    planned = {task.id: SimpleNamespace(task=task, working_set=4096)}
    job = (planned, host_target, TuningConfig(), None, tmp_path)
    KernelBuilder(*job).reference(task.id)

    def check(name, function):
        path = tmp_path / f"{name}.so"
        tirx.build(function, target="llvm").export_library(str(path))
        Timer(*job).check(BuiltKernel(task.id, task.variants[0], path))

    check("right", right)
    with pytest.raises(CandidateError) as caught:
        check("wrong", function_of(lambda x, y, i: x[i] * y[15 - i], dtype))
    assert caught.value.status == "wrong"


@pytest.mark.parametrize(
    ("compute", "dtype", "expected"),
    [
        (lambda x, y, i: x[i] * y[i], "int8", (-128, 128)),
        (lambda x, y, i: x[i] * y[i], "uint8", (0, 256)),
        (lambda x, y, i: x[i] * y[i], "int64", (-5, 5)),
        (lambda x, y, i: x[y[i]], "int64", (0, 16)),
        (lambda x, y, i: x[tirx.min(y[i].astype("int32"), 99)], "int8", (0, 16)),
        (lambda x, y, i: x[y[i] * 3], "int64", (0, 1)),
        (lambda x, y, i: x[i] // y[i], "int32", (1, 5)),
        (lambda x, y, i: x[i] % (2 * y[i] - 4), "int32", (1, 2)),
    ],
)
def test_integers_vary_as_far_as_their_use_allows(compute, dtype, expected):
    assert value_range(function_of(compute, dtype), 1, POSITIVE_REALS, {}) == expected


def test_an_index_is_followed_through_buffers_and_variables():
    table, ids = (te.placeholder((16,), "int64", name) for name in ("table", "ids"))
    name = tirx.Var("doubled", "int64")
    doubled = te.compute((16,), lambda i: tirx.Let(name, ids[i] * 2, name + name))
    out = te.compute((16,), lambda i: table[doubled[i]])
    function = te.create_prim_func([table, ids, out])
    assert [required_range(function, position, {}) for position in (0, 1)] == [None, (0, 1)]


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
