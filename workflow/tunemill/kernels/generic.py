"""Kernels that come as TIR: operators outside our families, and all of `space: stock`."""

import hashlib
from functools import cached_property
from math import prod
from typing import ClassVar

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.analysis import estimate_tir_flops
from tvm.s_tir.schedule import SBlockRV

from tunemill.arithmetic.means import with_wide_means
from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest
from tunemill.kernels.access import Access
from tunemill.kernels.kernel import OWN_KERNEL, Choice, Kernel, dimensions


class Generic(Kernel):
    """Has no design space: each block is parallel over its outer axes and vectorized."""

    FAMILY: ClassVar[str] = "generic"

    name: str
    operands: tuple[Access, ...]
    source: str
    """The function as TVM's JSON."""

    @cached_property
    def _function(self) -> tirx.PrimFunc:
        return tvm.ir.load_json(self.source)

    @property
    def identity(self) -> str:
        # The printed form, unlike the JSON, does not depend on which objects were shared.
        return hashlib.sha256(self._function.script(show_meta=True).encode()).hexdigest()

    @property
    def title(self) -> str:
        return f"{self.name}_{dimensions(*map(int, self._function.params[-1].shape)) or 1}"

    @property
    def flops(self) -> int:
        if self._opaque:
            return 0
        return int(estimate_tir_flops(tvm.IRModule({"main": self._function})))

    @property
    def _opaque(self) -> bool:
        """Whether it has loops of unknown length, which TVM's estimate cannot count."""
        found = []

        def look(loop: tirx.For | tirx.While) -> None:
            if isinstance(loop, tirx.While) or not isinstance(loop.extent, tirx.IntImm):
                found.append(loop)

        tvm_ffi.structural_walk(self._function.body, ((tirx.For, tirx.While), look))
        return bool(found)

    @property
    def inputs(self) -> tuple[Access, ...]:
        return self.operands

    @property
    def bytes(self) -> int:
        buffers = self._function.params
        return sum(prod(map(int, b.shape)) * tvm.DataType(str(b.dtype)).itemsize for b in buffers)

    def function(self, variant: str) -> tirx.PrimFunc:
        return self._function.with_attr(OWN_KERNEL, self.FAMILY)

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        body = self._function.body
        if not isinstance(body, s_tir.SBlockRealize) or body.block.name_hint != "root":
            return
        schedule_blocks(nest)


class Stock(Generic):
    """A kernel of TVM's own lowering, which TVM's own rules search and its own pipeline builds."""

    FAMILY = "stock"

    def function(self, variant: str) -> tirx.PrimFunc:
        return with_wide_means(self._function)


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
