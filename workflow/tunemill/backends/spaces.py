"""Tasks as MetaSchedule sees them: a workload for each variant, and a design space to search."""

from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import s_tir

from tunemill.backends.cpu.implementation import CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest
from tunemill.backends.implementation import Implementation
from tunemill.backends.registry import FAMILIES, implementation_for, variants_of
from tunemill.kernels.kernel import Kernel
from tunemill.kernels.tasks import Task
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Target


def task_of(kernel: Kernel, target: Target) -> Task:
    return Task(
        id=kernel.task_id,
        name=kernel.title,
        family=kernel.FAMILY,
        flops=kernel.flops,
        bytes=kernel.bytes,
        variants=variants_of(kernel, target),
        kernel=kernel.model_dump(mode="json"),
    )


def kernel_of(task: Task) -> Kernel:
    return FAMILIES[task.family].model_validate(task.kernel)


def implementation_of(task: Task, variant: str, target: Target) -> Implementation:
    return implementation_for(kernel_of(task), target, Variant.named(variant))


def workload(task: Task, variant: str, target: Target) -> tvm.IRModule:
    return implementation_of(task, variant, target).workload()


@dataclass(frozen=True)
class DesignSpace:
    implementation: CpuImplementation

    @cached_property
    def knobs(self) -> Knobs:
        return self.implementation.knobs()

    def apply(self, sch: s_tir.Schedule, decisions: dict[str, int]) -> None:
        """Schedule the workload. A decision indexes a knob's values, and is 0 if left out."""
        choice = {}
        for name, values in self.knobs.items():
            count, decision = len(values), decisions.get(name, 0)
            sample = sch.sample_categorical(list(range(count)), [1 / count] * count, decision)
            choice[name] = values[int(sch.get(sample))]
        nest = Nest(sch, self.implementation.cpu, choice.get("threads"))
        self.implementation.schedule(nest, choice)
        nest.finish()


def design_space(task: Task, variant: str, target: Target) -> DesignSpace:
    implementation = implementation_of(task, variant, target)
    if not isinstance(implementation, CpuImplementation):
        raise ValueError(f"target {target.name} has no design spaces")
    return DesignSpace(implementation)
