"""The processor's peak rate of fused multiply-adds: the ceiling for a direct kernel."""

import functools
import time
import timeit

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import Schedule

from tunemill.arithmetic.formula import expand_with_lets
from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.backends.cpu.build import OWN_KERNEL, build_kernel
from tunemill.backends.cpu.instructions import dot_instructions
from tunemill.backends.cpu.passes.words import DOT_FEATURE
from tunemill.backends.cpu.words import multiply
from tunemill.errors import TunemillError
from tunemill.kernels.kernel import Precision
from tunemill.targets.target import Target

_DEPTH = 64
_PASSES = 8192
_PER_STEP = {"float32": 1, "bfloat16": 2, "int8": 4}


def measure_peak(target: Target, calls: int = 25, precision: Precision = "float32") -> float:
    """GFLOP/s in a type, with the target's threads and vector width, in the fastest of `calls`.

    Each thread multiplies two panels that fit the first cache into a tile that fits the registers:

        parallel thread:
          for pass, k:
            unrolled row, half: tile[row, half, :] += left[k, row] * right[k, half, :]
    """
    if target.cpu is None:
        raise TunemillError(f"target {target.name} is not a CPU, so it has no FMA peak to measure")
    rows, lanes = target.cpu.vector_registers * 3 // 8, target.cpu.vector_bytes // 4
    shape = (target.threads, rows, 2, lanes)
    shapes = [(_DEPTH, rows), (_DEPTH, 2, lanes), shape]
    module, dtypes = _built(shape, target.model_dump_json(), precision)
    arrays = (
        np.full(each, 0.5, np.float32).view(x) for each, x in zip(shapes, dtypes, strict=True)
    )
    arguments, function = list(map(tvm.runtime.tensor, arrays)), module["main"]
    timer = timeit.Timer(lambda: function(*arguments), timer=time.perf_counter)
    seconds = min(timer.repeat(calls, number=1))
    return 2 * _PER_STEP[precision] * int(np.prod(shape)) * _DEPTH * _PASSES / seconds / 1e9


@functools.cache
def _built(
    shape: tuple[int, int, int, int], target_json: str, precision: Precision
) -> tuple[tvm.runtime.Module, list[str]]:
    """The module, and its arguments' types."""
    target = Target.model_validate_json(target_json)
    assert target.cpu is not None
    instruction = next(iter(dot_instructions(target.cpu, precision)), None)
    factors = {
        "float32": ("float32", "float32"),
        "bfloat16": (BFLOAT16, BFLOAT16),
        "int8": (instruction.activations if instruction else "uint8", "int8"),
    }[precision]
    _, rows, halves, lanes = shape
    stored = "float32" if precision == "float32" else "int32"
    left = te.placeholder((_DEPTH, rows), stored, "left")
    right = te.placeholder((_DEPTH, halves, lanes), stored, "right")
    passes, k = te.reduce_axis((0, _PASSES), "passes"), te.reduce_axis((0, _DEPTH), "k")
    tile = te.compute(
        shape,
        lambda _, row, half, lane: te.sum(
            multiply(left(k.var, row), right(k.var, half, lane), factors), [passes, k]
        ),
        name="tile",
    )
    function = te.create_prim_func([left, right, tile])
    function = function.with_body(expand_with_lets(function.body)).with_attr(OWN_KERNEL, "peak")
    schedule = Schedule(
        function.with_attr(DOT_FEATURE, instruction.feature) if instruction else function
    )
    block = schedule.get_sblock("tile")
    store = schedule.cache_write(block, 0, "local")
    thread, row, half, lane, outer, inner = schedule.get_loops(block)
    schedule.reorder(outer, inner, row, half, lane)
    schedule.reverse_compute_at(store, thread)
    schedule.parallel(thread)
    for loops in ((row, half, lane), schedule.get_loops(store)[-3:]):
        schedule.unroll(loops[0])
        schedule.unroll(loops[1])
        schedule.vectorize(loops[2])
    schedule.decompose_reduction(block, outer)
    return build_kernel(schedule.mod, target), [stored, stored, str(tile.dtype)]
