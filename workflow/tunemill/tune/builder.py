"""What a build worker does: traces become libraries, and tasks their reference outputs."""

from collections.abc import Mapping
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
from tunemill.kernels.tasks import Task
from tunemill.support.text import one_line
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target
from tunemill.timing import rpc
from tunemill.timing.inputs import example_arguments


class BuiltKernel(NamedTuple):
    """A built candidate."""

    task_id: str
    variant: str
    path: Path


class Builder:
    def __init__(
        self, tasks: Mapping[str, Task], target: Target, seed: int, is_remote: bool, scratch: Path
    ) -> None:
        self._tasks = tasks
        self._target = target
        self._seed = seed
        self._is_remote = is_remote
        self._scratch = scratch
        self._workloads: dict[tuple[str, str], tvm.IRModule] = {}

    def build(self, task_id: str, variant: str, trace: Any, name: str) -> BuiltKernel:
        """Build from the trace's JSON, as compile will, so that what is timed is what is kept."""
        if any(instruction[0] == "Tensorize" for instruction in trace[0]):
            load_intrinsics(tvm_target(self._target))
        schedule = Schedule(self._workload(task_id, variant))
        Trace.apply_json_to_schedule(trace, schedule)
        module = build.build_kernel(schedule.mod, self._target)
        path = self._scratch / f"{name}.so"
        try:
            if self._is_remote:
                path = rpc.export_for_device(module, path)
            else:
                module.export_library(str(path))
        except (OSError, RuntimeError) as error:
            raise self._machine_fault(error) from None
        return BuiltKernel(task_id, variant, path)

    def reference(self, task_id: str) -> None:
        """Run the unscheduled kernel on this machine, and save its outputs for the timer.

        It is the plainest variant, built by TVM's own pipeline, so that it shares as little as it
        can with the candidates that it judges.
        """
        task, target = self._tasks[task_id], self._target
        variant = task.variants[0]
        if len(task.variants) > 1:
            variant = min(task.variants, key=lambda name: _stages(self._workload(task_id, name)))
        arguments = example_arguments(task, variant, target, self._seed)
        is_here = target.cpu is not None and not self._is_remote
        host = tvm_target(target) if is_here else tvm.target.Target("llvm")
        module = tvm.tirx.build(self._workload(task_id, variant), host, STOCK_PIPELINE)
        tensors = [tvm.runtime.tensor(array) for array in arguments]
        module["main"](*tensors)
        outputs = tensors[len(spaces.kernel_of(task).inputs) :]
        try:
            save_weights(self._scratch, task_id, [tensor.numpy() for tensor in outputs])
        except OSError as error:
            raise self._machine_fault(error) from None

    def _workload(self, task_id: str, variant: str) -> tvm.IRModule:
        if (task_id, variant) not in self._workloads:
            task = self._tasks[task_id]
            self._workloads[task_id, variant] = spaces.workload(task, variant, self._target)
        return self._workloads[task_id, variant]

    def _machine_fault(self, error: Exception) -> TunemillError:
        return TunemillError(
            f"cannot save a kernel in {self._scratch} ({one_line(str(error), 200)}); "
            "check the free space there and the C compiler, then run again"
        )


def _stages(workload: tvm.IRModule) -> int:
    schedule = Schedule(workload)
    return len(schedule.get_child_blocks(schedule.get_sblock("root")))
