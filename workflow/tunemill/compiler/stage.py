"""The compile stage."""

import logging
from collections import defaultdict
from pathlib import Path

import tvm
from tvm import relax

from tunemill.compiler.assembly import assemble
from tunemill.compiler.kernels import KERNELS_FILE, Argument, CompiledKernel, KernelList
from tunemill.compiler.linking import link
from tunemill.compiler.selection import Selected, select
from tunemill.compiler.sharing import Packings
from tunemill.errors import ModelError
from tunemill.frontend.segments import RelaxSegment, tvm_segments
from tunemill.lowering.graph import Node
from tunemill.lowering.stage import lower
from tunemill.records import write_atomically
from tunemill.runtime.bundle import library_file, write_bundle
from tunemill.runtime.pool import WeightPool
from tunemill.runtime.program import PROGRAM_FILE, Program
from tunemill.runtime.weights import save_weights
from tunemill.schedules.build import pipeline_for
from tunemill.target import Space, Target
from tunemill.tasks import TaskList
from tunemill.tuning.database import Database
from tunemill.tvm_target import tvm_target

_LOG = logging.getLogger(__name__)


def compile_bundle(
    imported: Path,
    target: Target,
    database: Path | None,
    space: Space,
    out: Path,
    executor: str = "bytecode",
) -> None:
    """Without a database, every kernel gets its default schedule."""
    records = Database(database) if database else None
    out.mkdir(parents=True, exist_ok=True)
    program = Program.read(imported / PROGRAM_FILE)
    pool, packings = WeightPool(out) if program.dynamic else None, Packings()
    kernels = []
    for segment in tvm_segments(imported):
        kernels += _compile_segment(segment, target, records, space, out, executor, packings)
        if pool:
            pool.add(segment.name)
    if pool:
        for step in program.steps:
            if step.kind != "tvm":
                pool.add(step.name, source=imported)
        pool.finish()
    KernelList(kernels=tuple(kernels)).write(out / KERNELS_FILE)
    write_bundle(imported, out, target)
    for kernel in kernels:
        origin = "tuning record applied" if kernel.tuned else "no record: default schedule"
        _LOG.info("%s (%s, called %dx): %s", kernel.name, kernel.variant, kernel.calls, origin)


def check_tasks_compiled(extracted: TaskList, bundle: Path) -> None:
    """Compile lowers the model again. Had it found other kernels, their records would go unused."""
    compiled = {kernel.task for kernel in KernelList.read(bundle / KERNELS_FILE).kernels}
    if lost := [use.task.name for use in extracted.tasks if use.task.id not in compiled]:
        raise ModelError(
            "fail_build",
            f"the extracted task {lost[0]} is no kernel of the bundle, so its tuning would be "
            "lost; run again with --forcerun extract",
        )


def _compile_segment(
    segment: RelaxSegment,
    target: Target,
    records: Database | None,
    space: Space,
    out: Path,
    executor: str,
    packings: Packings,
) -> list[CompiledKernel]:
    lowered = lower(segment, target, space)
    callers: dict[str, list[Node]] = defaultdict(list)
    for node, task in lowered.tasks.items():
        callers[task.id].append(node)
    chosen = {}
    for id, (node, *_) in callers.items():
        task = lowered.tasks[node]
        default = None if segment.gives_tasks else packings.preferred(task, node)
        chosen[id] = select(task, target, records, default)
        packings.note(task, node, chosen[id].variant)
    module, weights = assemble(lowered.graph, {n: chosen[t.id] for n, t in lowered.tasks.items()})
    save_weights(out, segment.name, weights)
    del weights

    scheduled = tvm.IRModule({kernel.symbol: module[kernel.symbol] for kernel in chosen.values()})
    write_atomically(out / f"{segment.name}.tir.json", tvm.ir.save_json(scheduled))
    executable = relax.build(
        module,
        tvm_target(target),
        relax_pipeline=_planning(),
        tir_pipeline=pipeline_for(scheduled),
        exec_mode=executor,
    )
    link(executable, target, library_file(out, segment.name))
    return [_describe(segment.name, chosen[id], nodes) for id, nodes in callers.items()]


def _planning() -> tvm.transform.Pass:
    """TVM's passes after legalization: a reshape stays a view, and memory is planned statically."""
    transform = relax.transform
    return tvm.transform.Sequential(
        [
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
            transform.LowerAllocTensor(),
            transform.LowerRuntimeBuiltin(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ]
    )


def _describe(segment: str, kernel: Selected, nodes: list[Node]) -> CompiledKernel:
    return CompiledKernel(
        segment=segment,
        name=kernel.symbol,
        task=kernel.task.id,
        family=kernel.task.family,
        variant=kernel.variant,
        calls=len(nodes),
        flops=kernel.task.flops,
        tuned=kernel.tuned,
        arguments=tuple(
            Argument(shape=tuple(map(int, buffer.shape)), dtype=str(buffer.dtype))
            for buffer in kernel.function.params
        ),
        modules=tuple(dict.fromkeys(module for node in nodes for module in node.modules if module)),
    )
