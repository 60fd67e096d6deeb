"""What a build worker does: traces become libraries, and tasks their reference outputs."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import Trace

from tunemill.arithmetic.passes import STOCK_PIPELINE
from tunemill.backends import spaces
from tunemill.backends.cpu import build
from tunemill.bundle.weights import save_weights
from tunemill.database.intrinsics import load_intrinsics
from tunemill.errors import TunemillError
from tunemill.support.text import one_line
from tunemill.targets.tvm_target import tvm_target
from tunemill.timing import rpc
from tunemill.timing.inputs import example_arguments
from tunemill.tune.workers import WorkerSetup


class BuiltKernel(NamedTuple):
    task_id: str
    variant: str
    path: Path


class KernelBuilder(WorkerSetup):
    def build(self, task_id: str, variant: str, trace: Any, name: str) -> BuiltKernel:
        """Build from the trace's JSON, as compile will, so that what is timed is what is kept.
        None stands for the default schedule."""
        schedule = Schedule(self._workload(task_id, variant))
        if trace is None:
            spaces.design_space(self.tasks[task_id].task, variant, self.target).apply(schedule, {})
        else:
            if any(instruction[0] == "Tensorize" for instruction in trace[0]):
                load_intrinsics(tvm_target(self.target))
            Trace.apply_json_to_schedule(trace, schedule)
        module = build.build_kernel(schedule.mod, self.target)
        path = self.scratch / f"{name}.so"
        try:
            if self.remote:
                path = rpc.export_for_device(module, path)
            else:
                module.export_library(str(path))
        except (OSError, RuntimeError) as error:
            raise self._machine_fault(error) from None
        return BuiltKernel(task_id, variant, path)

    def reference(self, task_id: str) -> None:
        """Run the unscheduled kernel on this machine, and save its outputs for the timer.

        It is the variant with the fewest stages, built by TVM's own pipeline, so that it shares
        as little code as it can with the candidates that are compared with it.
        """
        task, target = self.tasks[task_id].task, self.target
        variant = task.variants[0]
        if len(task.variants) > 1:
            variant = min(task.variants, key=lambda name: _stages(self._workload(task_id, name)))
        arguments = example_arguments(task, variant, target, self.settings.seed)
        is_here = target.cpu is not None and self.remote is None
        host = tvm_target(target) if is_here else tvm.target.Target("llvm")
        module = tvm.tirx.build(self._workload(task_id, variant), host, STOCK_PIPELINE)
        tensors = [tvm.runtime.tensor(array) for array in arguments]
        module["main"](*tensors)
        outputs = tensors[len(spaces.kernel_of(task).inputs) :]
        try:
            save_weights(self.scratch, task_id, [tensor.numpy() for tensor in outputs])
        except OSError as error:
            raise self._machine_fault(error) from None

    @functools.cache  # noqa: B019  (a builder lives as long as its process)
    def _workload(self, task_id: str, variant: str) -> tvm.IRModule:
        return spaces.workload(self.tasks[task_id].task, variant, self.target)

    def _machine_fault(self, error: Exception) -> TunemillError:
        return TunemillError(
            f"cannot save a kernel in {self.scratch} ({one_line(str(error), 200)}); "
            "check the free space there and the C compiler, then run again"
        )


def _stages(workload: tvm.IRModule) -> int:
    schedule = Schedule(workload)
    return len(schedule.get_child_blocks(schedule.get_sblock("root")))
