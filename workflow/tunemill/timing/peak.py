"""The processor's peak rate of fused multiply-adds: the ceiling for a direct kernel."""

import functools
import time
import timeit

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import Schedule

from tunemill.errors import TunemillError
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

_DEPTH = 64
_PASSES = 8192


def measure_peak(target: Target, calls: int = 25) -> float:
    """GFLOP/s in fp32 with the target's threads and vector width, in the fastest of `calls`.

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
    arguments = [tvm.runtime.tensor(np.full(each, 0.5, np.float32)) for each in shapes]
    function = _built(shape, target.model_dump_json())["main"]
    timer = timeit.Timer(lambda: function(*arguments), timer=time.perf_counter)
    seconds = min(timer.repeat(calls, number=1))
    return 2 * int(np.prod(shape)) * _DEPTH * _PASSES / seconds / 1e9


@functools.cache
def _built(shape: tuple[int, int, int, int], target: str) -> tvm.runtime.Module:
    _, rows, halves, lanes = shape
    left = te.placeholder((_DEPTH, rows), name="left")
    right = te.placeholder((_DEPTH, halves, lanes), name="right")
    passes, k = te.reduce_axis((0, _PASSES), "passes"), te.reduce_axis((0, _DEPTH), "k")
    tile = te.compute(
        shape,
        lambda _, row, half, lane: te.sum(left[k, row] * right[k, half, lane], [passes, k]),
        name="tile",
    )
    schedule = Schedule(te.create_prim_func([left, right, tile]))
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
    return tvm.tirx.build(schedule.mod, target=tvm_target(Target.model_validate_json(target)))
