"""The compile stage."""

import logging
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import tvm
from tvm import tirx

from tunemill.backends.cpu.passes.threads import thread_limit
from tunemill.bundle.files import (
    C_FILES,
    CARRIED_FOLDER,
    CHECKS_FILE,
    MANIFEST_FILE,
    MODEL_LIBRARY,
    STEPS_LIBRARY,
)
from tunemill.bundle.kernels import KERNELS_FILE, Argument, CompiledKernel, KernelList
from tunemill.bundle.manifest import MODEL_FILE, BundleManifest, library_file
from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.torch_code import code_file
from tunemill.bundle.weights import WeightPool, save_weights, weight_files
from tunemill.compile.assembly import assemble
from tunemill.compile.machine_code import kernels_object, write_vm_library
from tunemill.compile.native.library import write_library
from tunemill.compile.native.plan import CompiledSegment
from tunemill.compile.packings import Packings
from tunemill.compile.selection import Selected, select
from tunemill.database.database import Database
from tunemill.extract.calibration import CALIBRATION_FILE, Calibration
from tunemill.extract.lowered import LOWERED_FILE, LoweredGraph, LoweredModel
from tunemill.extract.stage import extract, lower
from tunemill.importer.legalize import TVM_ERRORS
from tunemill.importer.segments import RelaxSegment, tvm_segments
from tunemill.kernels.tasks import TaskList
from tunemill.support.records import checksum, write_atomically
from tunemill.support.rewriting import find
from tunemill.targets.target import Space, Target

_LOG = logging.getLogger(__name__)


def compile_bundle(
    imported: Path,
    lowered: Path,
    target: Target,
    database: Path | None,
    out: Path,
    executor: str = "bytecode",
    calibration: Calibration | None = None,
    only_steps: bool = False,
    excluded: Collection[str] = (),
) -> None:
    """Without a database, every kernel gets its default schedule. `calibration` is the one that
    extract was given. With `only_steps`, the library never offers the whole model.
    No kernel takes an `excluded` method."""
    graphs = LoweredModel.read(lowered / LOWERED_FILE).segments
    records = Database(database) if database else None
    graphs = {name: _fastest(graph, target, records) for name, graph in graphs.items()}
    out.mkdir(parents=True, exist_ok=True)
    for earlier in (MODEL_LIBRARY, STEPS_LIBRARY, *C_FILES):
        (out / earlier).unlink(missing_ok=True)
    program = Program.read(imported / PROGRAM_FILE)
    pool = WeightPool(out) if _pools_weights(program) else None
    packings = Packings(tvm_segments(imported), graphs, target, records, excluded)
    compiler = _Compiler(target, records, executor, out, packings, calibration)
    segments = {}
    for segment in tvm_segments(imported):
        segments[segment.name] = compiler.compile(segment, graphs[segment.name])
        if pool:
            pool.add(segment.name)
    if pool:
        for step in program.steps:
            if step.kind != "tvm":
                pool.add(step.name, source=imported)
        pool.finish()
    kernels = [kernel for segment in segments.values() for kernel in segment.kernels]
    KernelList(kernels=tuple(kernels)).write(out / KERNELS_FILE)
    if calibration is not None:
        calibration.write(out / CALIBRATION_FILE)
    _carry_files(program, imported, out)
    if not target.is_gpu:
        write_library(program, segments, target, out, only_steps)
    _write_manifest(program, target, out)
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
    calibration: Calibration | None = None,
    only_steps: bool = False,
) -> TaskList:
    """Both stages at once, for callers that do not keep the lowered graphs."""
    with tempfile.TemporaryDirectory() as lowered:
        tasks = extract(imported, target, space, Path(lowered), calibration)
        compile_bundle(
            imported, Path(lowered), target, database, out, executor, calibration, only_steps
        )
    return tasks


@dataclass(frozen=True)
class _Compiler:
    target: Target
    records: Database | None
    executor: str
    out: Path
    packings: Packings
    calibration: Calibration | None

    def compile(self, segment: RelaxSegment, graph: LoweredGraph) -> CompiledSegment:
        try:
            return self._build(segment, graph, must_build=False)
        except TVM_ERRORS:
            if self.target.is_gpu:
                raise
            _LOG.warning("%s does not build; trying each kernel", segment.name, exc_info=True)
            return self._build(segment, graph, must_build=True)

    def _build(
        self, segment: RelaxSegment, graph: LoweredGraph, must_build: bool
    ) -> CompiledSegment:
        chosen = self._select(segment, graph, must_build)
        refused = {
            origin: chosen[call.task]
            for call in graph.calls
            if chosen[call.task].refusal and len(call.origins) > 1
            for origin in call.origins
        }
        if refused:  # the stored graph does not hold the parts of a fused kernel
            graph = lower(segment, self.target, "auto", refused, self.calibration)
            graph = _fastest(graph, self.target, self.records)
            chosen = self._select(segment, graph, must_build)
        module, weights, numbers = assemble(graph, chosen, segment.weights())
        save_weights(self.out, segment.name, weights, may_overlap=True)
        del weights

        scheduled = tvm.IRModule({each.symbol: module[each.symbol] for each in chosen.values()})
        write_atomically(self.out / f"{segment.name}.tir.json", tvm.ir.save_json(scheduled))
        code = b"" if self.target.is_gpu else kernels_object(scheduled, self.target)
        file = library_file(self.out, segment.name)
        write_vm_library(module, self.target, self.executor, code, file)
        kernels = [_describe(segment.name, each, graph, refused) for each in chosen.values()]
        loops = (loop for each in chosen.values() for loop in find(each.function.body, tirx.For))
        is_parallel = any(loop.kind == tirx.ForKind.PARALLEL for loop in loops)
        limits = {each.symbol: thread_limit(each.function.body) for each in chosen.values()}
        return CompiledSegment(segment.name, graph, kernels, numbers, code, is_parallel, limits)

    def _select(
        self, segment: RelaxSegment, graph: LoweredGraph, must_build: bool
    ) -> dict[str, Selected]:
        chosen: dict[str, Selected] = {}
        for call in graph.calls:
            if (task := graph.tasks[call.task]).id not in chosen:
                default = self.packings.variant(task)
                equivalents = graph.equivalents.get(task.id, ())
                kernel = select(task, self.target, self.records, default, equivalents, must_build)
                chosen[task.id] = self.packings.with_shared_table(kernel)
        return chosen


def _fastest(graph: LoweredGraph, target: Target, records: Database | None) -> LoweredGraph:
    offered = dict.fromkeys(each.alternative for each in graph.replacements)
    faster = records.faster(offered, target) if records else []
    chosen = graph.taking(faster)
    for each in (each for each in faster if chosen.tasks.keys() >= set(each.other)):
        kernels = " and ".join(graph.tasks[id].name for id in each.default)
        _LOG.info("%s: tuning chose %s", kernels, each.name)
    return chosen


def _pools_weights(program: Program) -> bool:
    """Whether several steps compute, and so may read the same weights."""
    return bool(program.dynamic) or sum(step.kind != "constants" for step in program.steps) > 1


def _describe(
    segment: str, kernel: Selected, graph: LoweredGraph, refused: Mapping[int, Selected]
) -> CompiledKernel:
    """`refused` has the fused kernels that were taken apart, by their origins."""
    calls = [call for call in graph.calls if call.task == kernel.task.id]
    origins = sorted(origin for call in calls for origin in call.origins if origin in refused)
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
        precision=kernel.implementation.precision,
        calls=len(calls),
        flops=kernel.task.flops,
        tuned=kernel.tuned,
        arguments=tuple(
            Argument(shape=tuple(map(int, buffer.shape)), dtype=str(buffer.dtype))
            for buffer in kernel.function.params
        ),
        modules=tuple(dict.fromkeys(module for call in calls for module in call.modules if module)),
        fallback="; ".join(filter(None, [*unfused, kernel.fallback])),
        replaces=tuple(wholes),
    )


def _carry_files(program: Program, imported: Path, out: Path) -> None:
    """Those that need no compiling."""
    carried = [] if program.graph else [imported / MODEL_FILE]
    carried += filter(Path.is_file, (imported / CARRIED_FOLDER).glob("*"))
    for step in program.steps:
        if step.kind != "tvm" and not _pools_weights(program):  # else compile has pooled them
            carried += weight_files(imported, step.name)
        if step.kind == "torch":
            carried.append(code_file(imported, step.name))
    for file in carried:
        shutil.copyfile(file, out / file.name)


def _write_manifest(program: Program, target: Target, out: Path) -> None:
    unlisted = (MANIFEST_FILE, CHECKS_FILE, *C_FILES)
    files = sorted(file for file in out.iterdir() if file.is_file() and file.name not in unlisted)
    manifest = BundleManifest(
        program=program,
        target=target,
        tvm_version=version("apache-tvm"),
        checksums={file.name: checksum(file) for file in files if not file.name.startswith(".")},
    )
    manifest.write(out / MANIFEST_FILE)
