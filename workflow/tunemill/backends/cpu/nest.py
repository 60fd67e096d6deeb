"""The scheduling steps that the kernel families share."""

import math
from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

import numpy as np
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.passes.threads import THREADS
from tunemill.support.rewriting import find
from tunemill.targets.target import Cpu

Count = TypeVar("Count", int, np.ndarray)


def unique(*values: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def ceil_div(a: Count, b: int) -> Count:
    return -(-a // b)


def power_of_two_below(limit: int) -> int:
    """The largest power of two that is at most `limit`."""
    return 1 << (limit.bit_length() - 1)


class Nest:
    """A loop nest that is being scheduled for one processor."""

    def __init__(self, sch: s_tir.Schedule, cpu: Cpu, threads: int | None = None) -> None:
        self.sch = sch
        self.threads = threads or cpu.threads
        self.cpu = cpu
        self.lanes = cpu.lanes
        self._reductions: list[tuple[SBlockRV, LoopRV]] = []

    def block(self, block: str | SBlockRV) -> SBlockRV:
        return self.sch.get_sblock(block) if isinstance(block, str) else block

    def loops(self, block: str | SBlockRV) -> list[LoopRV]:
        return list(self.sch.get_loops(self.block(block)))

    def extent(self, loop: LoopRV) -> int:
        return int(self.sch.get(loop).extent)

    def split(self, loop: LoopRV, *inner: int) -> list[LoopRV]:
        """Sizes need not divide: the TIR pipeline gives each tail its own code."""
        return list(self.sch.split(loop, [None, *inner]))

    def fuse(self, *loops: LoopRV) -> LoopRV:
        return self.sch.fuse(*loops) if len(loops) > 1 else loops[0]

    def parallel(
        self, *loops: LoopRV, enabled: bool = True, finer: Sequence[LoopRV] = ()
    ) -> LoopRV:
        """The `finer` loops, which come next, are fused too as far as the balance gains."""
        enabled = enabled and self.threads > 1
        is_one_job = prod(map(self.extent, loops)) == 1
        if enabled and finer and (is_one_job or jobs.splits_finely(self.cpu)):
            extents = [self.extent(loop) for loop in (*loops, *finer)]
            loops = (*loops, *finer)[: jobs.axis_counts(extents, len(loops), self.threads)[0]]
        fused = self.fuse(*loops)
        if enabled and self.extent(fused) > 1:
            self.sch.parallel(fused)
            if self.threads < min(self.cpu.threads, self.extent(fused)):
                self.sch.annotate(fused, THREADS, self.threads)
        return fused

    def unroll(self, *loops: LoopRV) -> None:
        for loop in loops:
            self.sch.unroll(loop)

    def unroll_by(self, loop: LoopRV, most: int) -> LoopRV:
        """Unroll as many steps as divide the loop, and return what is left of it."""
        if (steps := math.gcd(most, self.extent(loop))) > 1:
            loop, inner = self.split(loop, steps)
            self.unroll(inner)
        return loop

    def vectorize(self, loop: LoopRV, *, unroll: bool = False, width: int = 0) -> LoopRV:
        """Vectorize by whole registers, and return the loop over them."""
        outer, inner = self.split(loop, min(width or self.lanes, self.extent(loop)))
        self.sch.vectorize(inner)
        if unroll:
            self.sch.unroll(outer)
        return outer

    def place(self, block: str | SBlockRV, at: LoopRV) -> tuple[list[LoopRV], list[LoopRV]]:
        """Compute a block under a loop. Returns its own spatial and reduction loops."""
        block = self.block(block)
        self.sch.compute_at(block, at, preserve_unit_loops=True)
        reduces = [v.iter_type == tirx.IterVar.CommReduce for v in self.sch.get(block).iter_vars]
        own = list(zip(self.loops(block)[-len(reduces) :], reduces, strict=True))
        return [loop for loop, r in own if not r], [loop for loop, r in own if r]

    def accumulate(
        self, block: str | SBlockRV, at: LoopRV, unroll: int = 1, width: int = 0
    ) -> list[LoopRV]:
        """Keep a reduction's tile in registers, and return its reduction loops.

        for each reduction axis:
            for each spatial axis, unrolled:
                the last one, in vectors
        """
        block = self.block(block)
        spatial, reduction = self.place(block, at)
        self.sch.reorder(*reduction, *spatial)
        self.unroll(*spatial[:-1])
        self.vectorize(spatial[-1], unroll=True, width=width)
        reduction[-1] = self.unroll_by(reduction[-1], unroll)
        self._reductions.append((block, reduction[0]))
        return reduction

    def initialize_before(self, block: SBlockRV, loop: LoopRV) -> None:
        self._reductions.append((block, loop))

    def finish(self) -> None:
        """Split off each reduction's initial value. TVM refuses most primitives after that."""
        for block, loop in self._reductions:
            self.sch.decompose_reduction(block, loop)


class Part(Nest):
    """Schedules a kernel inside each job of another, which reads its block `out`."""

    def __init__(self, whole: Nest, job: LoopRV) -> None:
        super().__init__(whole.sch, whole.cpu, threads=1)
        self._reductions = whole._reductions
        self._own, _ = whole.place("out", job)

    def loops(self, block: str | SBlockRV) -> list[LoopRV]:
        return self._own if block == "out" else super().loops(block)


def schedule_blocks(nest: Nest) -> None:
    """A schedule for any TIR: each block is parallel over its outer axes and vectorized."""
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
    if find(nest.sch.get(block).body, tirx.While):  # TVM cannot vectorize one
        return
    pairs = list(zip(loops, kinds, strict=True))
    outer = [loop for loop, kind in pairs if kind == tirx.IterVar.DataPar]
    # Even a reduction of one step must lie inside the place where the total is initialized.
    reduction = [loop for loop, kind in pairs if kind == tirx.IterVar.CommReduce]
    spatial = [loop for loop in outer if nest.extent(loop) > 1]
    if not spatial or len(outer) + len(reduction) != len(loops):
        return
    unit = [loop for loop in outer if nest.extent(loop) == 1]
    large = jobs.is_worth_threads(prod(map(nest.extent, loops)), nest.cpu)
    last = spatial.pop()
    vector, lane = nest.split(last, min(nest.lanes, nest.extent(last)))
    nest.sch.reorder(*unit, *spatial, vector, *reduction, lane)
    if len(spatial) < 2 or reduction:
        nest.parallel(*spatial, vector, enabled=large)
    else:
        nest.parallel(*spatial, enabled=large, finer=[vector])
    nest.sch.vectorize(lane)
    if reduction:
        nest.initialize_before(block, reduction[0])
