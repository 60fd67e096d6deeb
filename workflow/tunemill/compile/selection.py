"""Choose each task's variant and schedule: the database's winner, the default, or a fallback."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunemill.backends.cpu.build import build_kernel
from tunemill.backends.implementation import Implementation
from tunemill.backends.spaces import DesignSpace, design_space, implementation_of
from tunemill.backends.stock import StockOnGpu
from tunemill.database.database import Database
from tunemill.errors import ModelError
from tunemill.importer.legalize import TVM_ERRORS
from tunemill.kernels.tasks import Task
from tunemill.kernels.variant import Variant
from tunemill.support.rewriting import find
from tunemill.support.text import one_line
from tunemill.targets.target import Target

_OTHER_POINTS = 8
"""How many more points of a variant's space are tried when TVM refuses its default."""


@dataclass(frozen=True)
class Selected:
    task: Task
    implementation: Implementation
    function: tirx.PrimFunc
    """Scheduled, unless `refusal` is set."""
    tuned: bool
    fallback: str = ""
    """What TVM refused, and what stands in for it."""
    refusal: str = ""
    """What TVM said, if it refused every schedule."""

    @property
    def variant(self) -> str:
        return str(self.implementation.variant)

    @property
    def symbol(self) -> str:
        return f"{self.task.name}_{self.task.id[:6]}"


def select(
    task: Task,
    target: Target,
    database: Database | None,
    default: str | None = None,
    equivalents: Sequence[str] = (),
    must_build: bool = False,
) -> Selected:
    """`default` is the variant to take, unless the database has confirmed records only of others,
    for the task or for an id in `equivalents`. With `must_build`, each schedule is also built on
    its own to try it."""
    tasks = (task.model_copy(update={"id": id}) for id in (task.id, *equivalents))
    winners = (database.best(each, target, default) for each in tasks) if database else ()
    winner = next(filter(None, winners), None)
    if winner and winner.variant != default and not Variant.named(winner.variant).may_be_default:
        winner = None  # only the caller can know whether the weights suit its method
    first = winner.variant if winner else default or task.variants[0]
    implementation = implementation_of(task, first, target)
    module = implementation.workload()
    if isinstance(implementation, StockOnGpu):  # an unscheduled kernel would not build there
        done = replay(task, module, winner.record) if winner else implementation.default_schedule()
        return Selected(task, implementation, done["main"], tuned=winner is not None)

    def finished(space: DesignSpace, scheduled: tvm.IRModule) -> tirx.PrimFunc:
        function = space.implementation.with_nonfinite_fallback(scheduled["main"])
        if must_build:
            build_kernel(tvm.IRModule({"main": function}), target)
        return function

    preferred = design_space(task, first, target)
    cause = refused = ""
    if winner:
        scheduled = replay(task, module, winner.record)
        try:
            return Selected(task, implementation, finished(preferred, scheduled), tuned=True)
        except TVM_ERRORS as error:
            refused, cause = "tuned", _cause(error)
    for space, decisions in _points(task, first, target):
        variant = str(space.implementation.variant)
        try:
            sch = s_tir.Schedule(module if variant == first else space.implementation.workload())
            space.apply(sch, decisions)
            function = finished(space, sch.mod)
        except TVM_ERRORS as error:
            refused, cause = refused or "default", cause or _cause(error)
            continue
        knobs = "other knobs" if decisions else "the default knobs"
        instead = knobs if variant == first else f"variant {variant}"
        fallback = refused and f"TVM refused its {refused} schedule ({cause}), so it has {instead}"
        return Selected(task, space.implementation, function, tuned=False, fallback=fallback)
    fallback = f"TVM refused every schedule ({cause}), so it runs unscheduled, which is slow"
    function = preferred.implementation.with_nonfinite_fallback(module["main"])
    return Selected(task, implementation, function, tuned=False, fallback=fallback, refusal=cause)


def _points(task: Task, first: str, target: Target) -> Iterator[tuple[DesignSpace, dict[str, int]]]:
    """For each variant, its default and then some other decisions, the same on every run."""
    draw = random.Random(task.id)
    for variant in dict.fromkeys([first, *task.variants]):
        space = design_space(task, variant, target)
        if variant != first and not space.implementation.variant.may_be_default:
            continue
        yield space, {}
        points = (
            tuple(draw.randrange(len(values)) for values in space.knobs.values())
            for _ in range(_OTHER_POINTS)
        )
        for point in filter(any, dict.fromkeys(points)):
            yield space, dict(zip(space.knobs, point, strict=True))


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
    """The blocks' names and sizes. A trace still applies if only the arithmetic changed."""
    blocks = find(function.body, s_tir.SBlock)
    return [(b.name_hint, *(str(var.dom.extent) for var in b.iter_vars)) for b in blocks]
