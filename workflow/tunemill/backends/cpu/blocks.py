"""A schedule for any TIR: each block is parallel over its outer axes and vectorized."""

from math import prod

from tvm import s_tir, tirx
from tvm.s_tir.schedule import SBlockRV

from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest


def schedule_blocks(nest: Nest) -> None:
    for block in nest.sch.get_child_blocks(nest.block("root")):
        try:
            _schedule_block(nest, block)
        except s_tir.ScheduleError:
            # TVM could not prove the move safe, as with a scan: the block stays serial.
            continue


def _schedule_block(nest: Nest, block: SBlockRV) -> None:
    kinds = [var.iter_type for var in nest.sch.get(block).iter_vars]
    loops = nest.loops(block)
    if len(loops) != len(kinds) or not loops:
        return
    if not all(isinstance(nest.sch.get(loop).extent, tirx.IntImm) for loop in loops):
        return
    pairs = list(zip(loops, kinds, strict=True))
    outer = [loop for loop, kind in pairs if kind == tirx.IterVar.DataPar]
    # Even a reduction of one step must lie inside the place where the total is initialized.
    reduction = [loop for loop, kind in pairs if kind == tirx.IterVar.CommReduce]
    spatial = [loop for loop in outer if nest.extent(loop) > 1]
    if not spatial or len(outer) + len(reduction) != len(loops):
        return
    unit = [loop for loop in outer if nest.extent(loop) == 1]
    large = prod(map(nest.extent, loops)) > PARALLEL_WORK
    last = spatial.pop()
    vector, lane = nest.split(last, min(nest.lanes, nest.extent(last)))
    nest.sch.reorder(*unit, *spatial, vector, *reduction, lane)
    nest.parallel(*spatial, *[vector] * (len(spatial) < 2 or bool(reduction)), enabled=large)
    nest.sch.vectorize(lane)
    if reduction:
        nest.initialize_before(block, reduction[0])
