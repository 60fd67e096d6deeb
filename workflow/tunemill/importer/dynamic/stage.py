"""The import stage for a model with symbolic dimensions."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram

from tunemill.bundle.dimensions import describe_sizes
from tunemill.bundle.program import Dynamic, Program
from tunemill.bundle.routes import Routes
from tunemill.bundle.structure import Signature
from tunemill.bundle.weight_pool import WeightPool
from tunemill.importer.assemble import import_graph
from tunemill.importer.dynamic.plan import Planner

log = logging.getLogger(__name__)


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
