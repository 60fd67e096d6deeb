"""The compile stage."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import relax

from tunemill.backends.cpu.build import pipeline_for
from tunemill.bundle.kernels import KERNELS_FILE, Argument, CompiledKernel, KernelList
from tunemill.bundle.manifest import library_file
from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.weight_pool import WeightPool
from tunemill.bundle.weights import save_weights
from tunemill.compile.assembly import assemble
from tunemill.compile.linking import link
from tunemill.compile.manifest import write_bundle
from tunemill.compile.selection import Selected, select
from tunemill.compile.sharing import Packings
from tunemill.database.database import Database
from tunemill.extract.graph import Node
from tunemill.extract.stage import Lowered, LoweredModel, extract, lower
from tunemill.importer.legalize import TVM_ERRORS
from tunemill.importer.segments import RelaxSegment, tvm_segments
from tunemill.kernels.tasks import Task, TaskList
from tunemill.support.records import write_atomically
from tunemill.targets.target import Space, Target
from tunemill.targets.tvm_target import tvm_target

_LOG = logging.getLogger(__name__)


def compile_bundle(
    imported: Path,
    lowered: Path,
    target: Target,
    database: Path | None,
    out: Path,
    executor: str = "bytecode",
) -> None:
    """Without a database, every kernel gets its default schedule."""
    space = LoweredModel.read(lowered / "graphs.json").space
    records = Database(database) if database else None
    out.mkdir(parents=True, exist_ok=True)
    program = Program.read(imported / PROGRAM_FILE)
    pool = WeightPool(out) if program.dynamic else None
    compiler = _Compiler(target, records, space, executor, out, Packings())
    kernels = []
    for segment in tvm_segments(imported):
        kernels += compiler.compile(segment)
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
        if kernel.fallback:
            _LOG.warning("warning: %s: %s", kernel.name, kernel.fallback)


def extract_and_compile(
    imported: Path,
    target: Target,
    database: Path | None,
    space: Space,
    out: Path,
    executor: str = "bytecode",
) -> TaskList:
    """Both stages at once, for callers that do not keep the lowered graphs."""
    with tempfile.TemporaryDirectory() as lowered:
        tasks = extract(imported, target, space, Path(lowered))
        compile_bundle(imported, Path(lowered), target, database, out, executor)
    return tasks


@dataclass(frozen=True)
class _Compiler:
    target: Target
    records: Database | None
    space: Space
    executor: str
    out: Path
    packings: Packings

    def compile(self, segment: RelaxSegment) -> list[CompiledKernel]:
        try:
            executable, kernels = self._build(segment, must_build=False)
        except TVM_ERRORS:
            if self.target.cpu is None:
                raise
            _LOG.warning("%s does not build; trying each kernel", segment.name, exc_info=True)
            executable, kernels = self._build(segment, must_build=True)
        link(executable, self.target, library_file(self.out, segment.name))
        return kernels

    def _build(
        self, segment: RelaxSegment, must_build: bool
    ) -> tuple[relax.VMExecutable, list[CompiledKernel]]:
        lowered = lower(segment, self.target, self.space)
        chosen = self._select(segment, lowered, must_build)
        refused = {
            origin: kernel
            for node, kernel in chosen.items()
            if kernel.refusal and len(node.origins) > 1
            for origin in node.origins
        }
        if refused:
            lowered = lower(segment, self.target, self.space, unfused=refused)
            chosen = self._select(segment, lowered, must_build)
        module, weights = assemble(lowered.graph, chosen)
        save_weights(self.out, segment.name, weights)
        del weights

        callers: dict[str, list[Node]] = defaultdict(list)
        for node, kernel in chosen.items():
            callers[kernel.symbol].append(node)
        scheduled = tvm.IRModule({symbol: module[symbol] for symbol in callers})
        write_atomically(self.out / f"{segment.name}.tir.json", tvm.ir.save_json(scheduled))
        executable = relax.build(
            module,
            tvm_target(self.target),
            relax_pipeline=_planning(),
            tir_pipeline=pipeline_for(scheduled),
            exec_mode=self.executor,
        )
        kernels = [_describe(segment.name, chosen[ns[0]], ns, refused) for ns in callers.values()]
        return executable, kernels

    def _select(
        self, segment: RelaxSegment, lowered: Lowered, must_build: bool
    ) -> dict[Node, Selected]:
        equivalents: dict[str, list[Task]] = defaultdict(list)
        for node, task in lowered.equivalents.items():
            equivalents[lowered.tasks[node].id].append(task)
        chosen: dict[str, Selected] = {}
        for node, task in lowered.tasks.items():
            if task.id not in chosen:
                default = None if segment.gives_tasks else self.packings.preferred(task, node)
                chosen[task.id] = select(
                    task, self.target, self.records, default, equivalents[task.id], must_build
                )
                self.packings.note(task, node, chosen[task.id].variant)
        return {node: chosen[task.id] for node, task in lowered.tasks.items()}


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


def _describe(
    segment: str, kernel: Selected, nodes: list[Node], refused: Mapping[int, Selected]
) -> CompiledKernel:
    """`refused` has the fused kernels that were taken apart, by their origins."""
    origins = sorted(origin for node in nodes for origin in node.origins if origin in refused)
    wholes = {refused[origin].task.id: refused[origin] for origin in origins}
    unfused = (
        f"TVM refused every schedule of {whole.task.name} ({whole.refusal}), so it is not fused"
        for whole in wholes.values()
    )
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
        fallback="; ".join(filter(None, [*unfused, kernel.fallback])),
        replaces=tuple(wholes),
    )
