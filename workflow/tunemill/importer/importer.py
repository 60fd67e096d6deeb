"""One traced graph, from choosing what TVM runs to the files of its segments."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import Node

from tunemill.bundle.program import Graph
from tunemill.errors import ModelError
from tunemill.importer.assemble import assemble
from tunemill.importer.check import first_fault, of_its_kind
from tunemill.importer.graph import AtenGraph
from tunemill.importer.partition import refusals


def import_graph(
    graph: AtenGraph,
    outputs: list[Node],
    examples: Sequence[torch.Tensor] | None,
    out: Path,
    prefix: str = "",
    keep_in_torch: dict[Node, str] | None = None,
) -> Graph:
    """`examples` are inputs to check the conversion on. Without them it is not checked."""
    refused = refusals(graph, keep_in_torch)
    while examples is not None and (fault := first_fault(graph, refused, examples, quick=True)):
        if fault.builds:
            raise ModelError("fail_import", str(fault))
        unbuilt = dict.fromkeys(of_its_kind(graph, fault.node), f"it {fault.problem}")
        refused = refusals(graph, refused | unbuilt)
    return assemble(graph, outputs, refused, out, prefix)
