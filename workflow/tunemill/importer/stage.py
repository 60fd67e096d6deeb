"""The import stage."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tunemill.bundle.dimensions import describe_sizes
from tunemill.bundle.files import CARRIED_FOLDER
from tunemill.bundle.program import PROGRAM_FILE, Dynamic, Program
from tunemill.bundle.routes import Routes
from tunemill.bundle.structure import Signature
from tunemill.bundle.weights import WeightPool
from tunemill.export.exported import Exported
from tunemill.export.tracing import export_program
from tunemill.importer.assemble import import_graph
from tunemill.importer.check import first_fault
from tunemill.importer.dynamic.plan import Planner
from tunemill.importer.dynamo import import_split_model, subgraph_runs
from tunemill.importer.graph import trace
from tunemill.importer.partition import refusals
from tunemill.models.calls import FlatModule, signature_of
from tunemill.models.sources.base import Call
from tunemill.runtime.tensors import to_torch

log = logging.getLogger(__name__)


@torch.no_grad()
def import_model(export: Path, out: Path) -> None:
    exported = Exported(export)
    signature, refusal = exported.info.signature, exported.info.refusal
    examples = [case.inputs for case in exported.cases()]
    if signature.dimensions:
        first_sample = Exported(exported.samples[0]).cases()[0].inputs
        program = import_dynamic(exported.program(), signature, first_sample, out)
    elif refusal is None:
        traced = trace(exported.program())
        graph = import_graph(traced, traced.outputs, examples[0], out)
        program = Program(signature=signature, graph=graph)
    else:
        described = exported.case_set().described() if exported.info.repeatable else {}
        answers = {which: case.converted(to_torch) for which, case in described.items()}
        program = import_split_model(exported.module(), signature, examples, refusal, out, answers)
    for fallback in program.fallbacks:
        place = fallback.module or "forward"
        log.info("%s in %s stays in PyTorch: %s", fallback.operator, place, fallback.reason)
    if (export / CARRIED_FOLDER).is_dir():
        shutil.copytree(export / CARRIED_FOLDER, out / CARRIED_FOLDER)
    program.write(out / PROGRAM_FILE)


@torch.no_grad()
def import_module(
    model: torch.nn.Module, inputs: Sequence[torch.Tensor], out: Path, check: bool = True
) -> Program:
    """Import a module that is at hand, without the export stage."""
    result = model(*(tensor.clone() for tensor in inputs))
    signature = signature_of(model, Call(tuple(inputs)), result, fills={})
    traced = trace(export_program(FlatModule(model, signature), tuple(inputs), signature))
    graph = import_graph(traced, traced.outputs, inputs if check else None, out)
    program = Program(signature=signature, graph=graph)
    program.write(out / PROGRAM_FILE)
    return program


@torch.no_grad()
def find_wrong_operator(export: Path) -> str | None:
    """For a bundle that proved wrong. It checks every operator; the stage checks only some."""
    exported = Exported(export)
    program = exported.program()
    signature = exported.info.signature
    case_set = (Exported(exported.samples[0]) if exported.samples else exported).case_set()
    examples = [case.converted(to_torch).inputs for case in case_set.described().values()]
    if program is None:
        runs = subgraph_runs(exported.module(), signature, examples)
    elif exported.samples:
        planner = Planner(program, signature.dimensions)
        runs = [(planner.build(planner.programs()[0])[0], examples)]
    else:
        runs = [(trace(program), examples)]
    for graph, all_inputs in runs:
        refused = refusals(graph)
        for inputs in all_inputs:
            if fault := first_fault(graph, refused, inputs, quick=False):
                return str(fault) if fault.builds else None
    return None


def import_dynamic(
    exported: ExportedProgram,
    signature: Signature,
    examples: Sequence[torch.Tensor] | None,
    out: Path,
) -> Program:
    """`examples` are at the first sample's sizes. Only that program's operators are checked here:
    the others differ in size alone, and the accuracy gate checks the padding."""
    planner = Planner(exported, signature.dimensions)
    pool = WeightPool(out)
    graphs, capacities = [], []
    for index, planned in enumerate(planner.programs()):
        reach = "up to " if planned.padded else ""
        log.info("program %d serves %s%s", index, reach, describe_sizes(planned.sizes))
        static, capacity = planner.build(planned)
        graph = import_graph(static, static.outputs, None if index else examples, out, f"p{index}_")
        for step in graph.steps:
            pool.add(step.name)
        graphs.append(graph)
        capacities.append(capacity)
    pool.finish()
    routes = Routes(capacities=tuple(capacities), split=planner.split)
    dynamic = Dynamic(graphs=tuple(graphs), routes=routes)
    return Program(signature=signature, graph=graphs[0], dynamic=dynamic)
