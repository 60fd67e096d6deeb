"""Tasks as MetaSchedule sees them: a workload for each variant, and a design space to search."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import s_tir, tirx

from tunemill.backends.cpu.nest import Nest
from tunemill.backends.cpu.nonfinite import with_direct_kernel
from tunemill.kernels.attention import Attention
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.generic import Generic, Stock, schedule_blocks
from tunemill.kernels.kernel import Kernel, Knobs, function_of
from tunemill.kernels.pointwise import Pointwise
from tunemill.kernels.product import Product
from tunemill.kernels.rows import Rows
from tunemill.kernels.tasks import WORKLOAD_VERSION, Task
from tunemill.kernels.window import Window
from tunemill.targets.target import Cpu, Target

FAMILIES: dict[str, type[Kernel]] = {
    family.FAMILY: family
    for family in (
        Product,
        Convolution,
        Window,
        Expansion,
        Attention,
        Rows,
        Pointwise,
        Generic,
        Stock,
    )
}


def task_of(kernel: Kernel, target: Target) -> Task:
    identity = f"{WORKLOAD_VERSION} {kernel.FAMILY} {kernel.identity}"
    return Task(
        id=hashlib.sha256(identity.encode()).hexdigest()[:16],
        name=kernel.title,
        family=kernel.FAMILY,
        flops=kernel.flops,
        bytes=kernel.bytes,
        variants=kernel.variants(target.cpu) if target.cpu else ("plain",),
        kernel=kernel.model_dump(mode="json"),
    )


def kernel_of(task: Task) -> Kernel:
    return FAMILIES[task.family].model_validate(task.kernel)


def workload(task: Task, variant: str, target: Target) -> tvm.IRModule:
    return tvm.IRModule(
        {"main": kernel_of(task).function(variant).with_attr("global_symbol", "main")}
    )


def with_nonfinite_fallback(
    task: Task, variant: str, scheduled: tirx.PrimFunc, cpu: Cpu
) -> tirx.PrimFunc:
    """A scheduled kernel as a bundle holds it: right for infinities and NaN too."""
    if (tensors := kernel_of(task).direct_tensors(variant)) is None:
        return scheduled
    nest = Nest(s_tir.Schedule(function_of(tensors)), cpu)
    schedule_blocks(nest)
    nest.finish()
    return with_direct_kernel(scheduled, nest.sch.mod["main"])


@dataclass(frozen=True)
class DesignSpace:
    kernel: Kernel
    variant: str
    cpu: Cpu

    @cached_property
    def knobs(self) -> Knobs:
        return self.kernel.knobs(self.variant, self.cpu)

    @property
    def weights(self) -> tuple[int, ...]:
        """Which arguments are weights, and so come from beyond the core's caches in a model."""
        return tuple(index for index, access in enumerate(self.kernel.inputs) if access.constant)

    def apply(self, sch: s_tir.Schedule, decisions: dict[str, int] | None) -> None:
        """Schedule the workload. A knob left out takes its default; None samples them all."""
        choice = {}
        for name, values in self.knobs.items():
            count = len(values)
            decision = None if decisions is None else decisions.get(name, 0)
            sample = sch.sample_categorical(list(range(count)), [1 / count] * count, decision)
            choice[name] = values[int(sch.get(sample))]
        nest = Nest(sch, self.cpu)
        self.kernel.schedule(nest, self.variant, choice)
        nest.finish()

    def decisions(self, trace: s_tir.Trace) -> dict[str, int]:
        samples = [step for step in trace.insts if step.kind.name == "SampleCategorical"]
        return {
            name: int(trace.get_decision(sample))
            for name, sample in zip(self.knobs, samples, strict=True)
        }


def design_space(task: Task, variant: str, target: Target) -> DesignSpace:
    if target.cpu is None:
        raise ValueError(f"target {target.name} has no design spaces")
    return DesignSpace(kernel_of(task), variant, target.cpu)
