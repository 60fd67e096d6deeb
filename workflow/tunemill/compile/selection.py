"""Choose each task's variant and schedule: the database's winner, the default, or a fallback."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunemill.backends.cpu.build import build_kernel
from tunemill.backends.spaces import design_space, with_nonfinite_fallback, workload
from tunemill.database.database import Database
from tunemill.errors import ModelError
from tunemill.importer.legalize import TVM_ERRORS
from tunemill.kernels.tasks import Task
from tunemill.support.rewriting import find
from tunemill.support.text import one_line
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

_OTHER_POINTS = 8
"""How many more points of a variant's space are tried when TVM refuses its default."""


@dataclass(frozen=True)
class Selected:
    task: Task
    variant: str
    function: tirx.PrimFunc
    """Scheduled, unless `refusal` is set."""
    tuned: bool
    fallback: str = ""
    """What TVM refused, and what stands in for it."""
    refusal: str = ""
    """What TVM said, if it refused every schedule."""

    @property
    def symbol(self) -> str:
        return f"{self.task.name}_{self.task.id[:6]}"


def select(
    task: Task,
    target: Target,
    database: Database | None,
    default: str | None = None,
    equivalents: Sequence[Task] = (),
    must_build: bool = False,
) -> Selected:
    """`default` is the variant to take if the database has no winner, for the task or for one of
    its `equivalents`. With `must_build`, each schedule is also built on its own to try it."""
    winners = (database.best(each, target) for each in (task, *equivalents)) if database else ()
    winner = next(filter(None, winners), None)
    first = winner.variant if winner else default or task.variants[0]
    module = workload(task, first, target)
    if target.cpu is None:
        scheduled = replay(task, module, winner.record) if winner else _gpu_default(module, target)
        return Selected(task, first, scheduled["main"], tuned=winner is not None)

    cpu = target.cpu

    def finished(variant: str, scheduled: tvm.IRModule) -> tirx.PrimFunc:
        function = with_nonfinite_fallback(task, variant, scheduled["main"], cpu)
        if must_build:
            build_kernel(tvm.IRModule({"main": function}), target)
        return function

    cause = refused = ""
    if winner:
        scheduled = replay(task, module, winner.record)
        try:
            return Selected(task, first, finished(first, scheduled), tuned=True)
        except TVM_ERRORS as error:
            refused, cause = "tuned", _cause(error)
    for variant, decisions in _points(task, first, target):
        try:
            sch = s_tir.Schedule(module if variant == first else workload(task, variant, target))
            design_space(task, variant, target).apply(sch, decisions)
            function = finished(variant, sch.mod)
        except TVM_ERRORS as error:
            refused, cause = refused or "default", cause or _cause(error)
            continue
        knobs = "other knobs" if decisions else "the default knobs"
        instead = knobs if variant == first else f"variant {variant}"
        fallback = refused and f"TVM refused its {refused} schedule ({cause}), so it has {instead}"
        return Selected(task, variant, function, tuned=False, fallback=fallback)
    fallback = f"TVM refused every schedule ({cause}), so it runs unscheduled, which is slow"
    function = with_nonfinite_fallback(task, first, module["main"], cpu)
    return Selected(task, first, function, tuned=False, fallback=fallback, refusal=cause)


def _points(task: Task, first: str, target: Target) -> Iterator[tuple[str, dict[str, int]]]:
    """For each variant, its default and then some other decisions, the same on every run."""
    draw = random.Random(task.id)
    for variant in dict.fromkeys([first, *task.variants]):
        yield variant, {}
        knobs = design_space(task, variant, target).knobs
        points = (
            tuple(draw.randrange(len(values)) for values in knobs.values())
            for _ in range(_OTHER_POINTS)
        )
        for point in filter(any, dict.fromkeys(points)):
            yield variant, dict(zip(knobs, point, strict=True))


def _cause(error: Exception) -> str:
    """TVM's first line: the rest prints the whole kernel."""
    return one_line(str(error).strip().partition("\n")[0], 120).rstrip(".")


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
    return [(b.name_hint, *(str(var.dom.extent) for var in b.iter_vars)) for b in blocks]


def _gpu_default(module: tvm.IRModule, target: Target) -> tvm.IRModule:
    from tvm.s_tir import dlight

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with tvm_target(target):
        return dlight.ApplyDefaultSchedule(*rules)(module)
