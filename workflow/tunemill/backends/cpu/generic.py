"""Operators outside our families. They have one schedule, and no knobs."""

from tvm import s_tir, tirx

from tunemill.backends.cpu.build import OWN_KERNEL
from tunemill.backends.cpu.implementation import Choice, CpuImplementation
from tunemill.backends.cpu.nest import Nest, schedule_blocks
from tunemill.kernels.generic import Generic


class CpuGeneric(CpuImplementation):
    KERNEL = Generic
    kernel: Generic

    def function(self) -> tirx.PrimFunc:
        return self.kernel.load().with_attr(OWN_KERNEL, self.kernel.FAMILY)

    def schedule(self, nest: Nest, choice: Choice) -> None:
        body = nest.sch.mod["main"].body
        if isinstance(body, s_tir.SBlockRealize) and body.block.name_hint == "root":
            schedule_blocks(nest)
