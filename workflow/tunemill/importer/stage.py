"""The import stage."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.structure import Signature
from tunemill.export.exported import Exported
from tunemill.export.tracing import export_program
from tunemill.importer.check import first_fault
from tunemill.importer.dynamic.stage import import_dynamic, planner_of
from tunemill.importer.dynamo import import_split_model, subgraph_runs
from tunemill.importer.graph import trace
from tunemill.importer.importer import import_graph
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
        program = _import_whole(exported.program(), signature, examples[0], out)
    else:
        described = exported.case_set().described() if exported.info.repeatable else {}
        answers = {which: case.converted(to_torch) for which, case in described.items()}
        program = import_split_model(exported.module(), signature, examples, refusal, out, answers)
    for fallback in program.fallbacks:
        place = fallback.module or "forward"
        log.info("%s in %s stays in PyTorch: %s", fallback.operator, place, fallback.reason)
    program.write(out / PROGRAM_FILE)


@torch.no_grad()
def import_module(
    model: torch.nn.Module, inputs: Sequence[torch.Tensor], out: Path, check: bool = True
) -> Program:
    """Import a module that is at hand, without the export stage."""
    result = model(*(tensor.clone() for tensor in inputs))
    signature = signature_of(model, Call(tuple(inputs)), result, fills={})
    exported = export_program(FlatModule(model, signature), tuple(inputs), signature)
    program = _import_whole(exported, signature, inputs if check else None, out)
    program.write(out / PROGRAM_FILE)
    return program


@torch.no_grad()
def find_wrong_operator(export: Path) -> str | None:
    """Check every operator, where the stage checks a sample: for a bundle that proved wrong."""
    exported = Exported(export)
    program = exported.program()
    signature = exported.info.signature
    case_set = (Exported(exported.samples[0]) if exported.samples else exported).case_set()
    examples = [case.converted(to_torch).inputs for case in case_set.described().values()]
    if program is None:
        runs = subgraph_runs(exported.module(), signature, examples)
    elif exported.samples:
        planner = planner_of(program, signature)
        runs = [(planner.rewrite(planner.programs()[0]).graph, examples)]
    else:
        runs = [(trace(program), examples)]
    for graph, all_inputs in runs:
        refused = refusals(graph)
        for inputs in all_inputs:
            if fault := first_fault(graph, refused, inputs, quick=False):
                return str(fault) if fault.builds else None
    return None


def _import_whole(
    exported: torch.export.ExportedProgram,
    signature: Signature,
    examples: Sequence[torch.Tensor] | None,
    out: Path,
) -> Program:
    graph = trace(exported)
    return Program(signature=signature, graph=import_graph(graph, graph.outputs, examples, out))
