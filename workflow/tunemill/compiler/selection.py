"""Choose each task's variant and schedule: the database's winner, or the default."""

from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunemill.errors import ModelError
from tunemill.rewriting import find
from tunemill.schedules.spaces import design_space, workload
from tunemill.target import Target
from tunemill.tasks import Task
from tunemill.tuning.database import Database
from tunemill.tvm_target import tvm_target


@dataclass(frozen=True)
class Selected:
    task: Task
    variant: str
    function: tirx.PrimFunc
    """Scheduled."""
    tuned: bool

    @property
    def symbol(self) -> str:
        return f"{self.task.name}_{self.task.id[:6]}"


def select(
    task: Task, target: Target, database: Database | None, default: str | None = None
) -> Selected:
    """`default` is the variant to take if the database has no winner."""
    winner = database.best(task, target) if database else None
    variant = winner.variant if winner else default or task.variants[0]
    module = workload(task, variant, target)
    if winner:
        scheduled = replay(task, module, winner.record)
    elif target.cpu is None:
        scheduled = _gpu_default(module, target)
    else:
        sch = s_tir.Schedule(module)
        design_space(task, variant, target).apply(sch, {})
        scheduled = sch.mod
    return Selected(task, variant, scheduled["main"], tuned=winner is not None)


def replay(task: Task, module: tvm.IRModule, record: tvm_ffi.Object) -> tvm.IRModule:
    """A record that exists must be used: compiling the default instead would hide lost tuning."""
    unusable = f"the tuning record of {task.name} does not fit its kernel"
    advice = f"remove task {task.id} from the database and tune again"
    if _loop_nests(record.workload.mod["main"]) != _loop_nests(module["main"]):
        raise ModelError("fail_build", f"{unusable}; {advice}")
    sch = s_tir.Schedule(module)
    try:
        record.trace.apply_to_schedule(sch, remove_postproc=False)
    except s_tir.ScheduleError as error:
        raise ModelError("fail_build", f"{unusable}; {advice}") from error
    return sch.mod


def _loop_nests(function: tirx.PrimFunc) -> list[tuple[str, ...]]:
    """All that a trace depends on. It still applies after a release has mended the arithmetic."""
    blocks = find(function.body, s_tir.SBlock)
    nests = [(b.name_hint, *(str(var.dom.extent) for var in b.iter_vars)) for b in blocks]
    return [*nests, *(tuple(map(str, buffer.shape)) for buffer in function.params)]


def _gpu_default(module: tvm.IRModule, target: Target) -> tvm.IRModule:
    from tvm.s_tir import dlight

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with tvm_target(target):
        return dlight.ApplyDefaultSchedule(*rules)(module)
