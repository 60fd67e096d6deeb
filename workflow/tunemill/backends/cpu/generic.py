"""Operators outside our families. They have one schedule, on more or fewer threads."""

from math import prod

from tvm import s_tir, tirx

from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.build import OWN_KERNEL
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, schedule_blocks
from tunemill.kernels.generic import Generic


class CpuGeneric(CpuImplementation):
    KERNEL = Generic
    kernel: Generic

    def function(self) -> tirx.PrimFunc:
        return self.kernel.load().with_attr(OWN_KERNEL, self.kernel.FAMILY)

    def knobs(self) -> Knobs:
        elements = max(self.kernel.flops, *map(prod, self.kernel.output_shapes))
        return self.thread_knob(jobs.is_worth_threads(elements, self.cpu))

    def schedule(self, nest: Nest, choice: Choice) -> None:
        body = nest.sch.mod["main"].body
        if isinstance(body, s_tir.SBlockRealize) and body.block.name_hint == "root":
            schedule_blocks(nest)
