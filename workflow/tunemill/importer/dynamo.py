"""Imports TorchDynamo's subgraphs: for a model that torch.export refuses, and for the backend."""

import contextlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tunemill.accuracy.cases import Case
from tunemill.bundle.program import Fallback, Program, Subgraph
from tunemill.bundle.structure import Signature
from tunemill.errors import ModelError
from tunemill.export import fast_paths, tracing
from tunemill.importer.assemble import import_graph
from tunemill.importer.graph import AtenGraph, trace
from tunemill.importer.partition import views_behind
from tunemill.importer.recording import Recording, SubgraphCall
from tunemill.models.calls import FlatModule
from tunemill.runtime.dynamo import share_memory
from tunemill.support.text import one_line


class Untraceable(Exception):
    """A subgraph that PyTorch cannot turn into ATen operators. It stays in PyTorch whole."""


def import_split_model(
    model: torch.nn.Module,
    signature: Signature,
    examples: Sequence[Sequence[torch.Tensor]],
    refusal: str,
    out: Path,
    answers: Mapping[str, Case] | None = None,
) -> Program:
    """Every subgraph that the examples reach is imported.

    `answers` are eager's, which the model must also give under TorchDynamo.
    """
    recording = Recording(model, signature, examples, out)
    for which, case in (answers or {}).items():
        if difference := tracing.difference(recording.answer(case.inputs), case, which, signature):
            queries = tracing.mode_queries(FlatModule(model, signature), case.inputs)
            raise ModelError("fail_import", tracing.other_path(difference, queries))
    subgraphs: list[Subgraph] = []
    untraceable = []
    breaks = [Fallback(operator="Python code", module="", reason=refusal)]
    reason = "TorchDynamo runs it between its subgraphs"
    breaks += [Fallback(operator=name, module="", reason=reason) for name in recording.outside]
    for key, call in recording.calls.items():
        try:
            subgraphs.append(import_subgraph(call, out, key, f"g{len(subgraphs)}_"))
        except Untraceable as error:
            untraceable.append(key)
            nodes = (node for node in call.graph.graph.nodes if node.op.startswith("call_"))
            names = (getattr(node.target, "__name__", node.target) for node in nodes)
            breaks += [
                Fallback(operator=name, module=call.module, reason=str(error)) for name in names
            ]
    return Program(
        signature=signature,
        graph=None,
        subgraphs=tuple(subgraphs),
        untraceable=tuple(untraceable),
        graph_breaks=tuple(breaks),
    )


def subgraph_runs(
    model: torch.nn.Module, signature: Signature, examples: Sequence[Sequence[torch.Tensor]]
) -> list[tuple[AtenGraph, list[Any]]]:
    """Each subgraph that can be traced, with the inputs that it got from each example."""
    calls: dict[tuple[Any, ...], list[SubgraphCall]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for inputs in examples:
            for key, call in Recording(model, signature, [inputs], Path(folder)).calls.items():
                calls[key, *call.weights].append(call)
    runs = []
    for alike in calls.values():
        with contextlib.suppress(Untraceable):
            graph, position_of = _trace(alike[0])
            positions = position_of.values()
            runs.append((graph, [[call.args[at].detach() for at in positions] for call in alike]))
    return runs


def import_subgraph(call: SubgraphCall, out: Path, key: str = "", prefix: str = "") -> Subgraph:
    """For the call's shapes and numbers, with its weights built in."""
    graph, position_of = _trace(call)
    views = _shared_views(graph)
    examples = [call.args[position].detach() for position in position_of.values()]
    return Subgraph(
        key=key,
        graph=import_graph(graph, graph.results, examples, out, prefix, keep_in_torch=views),
        inputs=tuple(position_of.values()),
        updates=tuple(position_of[node] for node in graph.updates),
        results=tuple("tensor" if isinstance(each, Node) else each for each in graph.outputs),
    )


class _WithNumbers(torch.nn.Module):
    """A subgraph that takes only its tensors: sizes and other numbers are fixed."""

    def __init__(self, module: GraphModule, args: Sequence[Any]) -> None:
        super().__init__()
        self.subgraph = module
        self.numbers = [None if isinstance(arg, torch.Tensor) else arg for arg in args]

    def forward(self, *tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        return self.subgraph(*(next(remaining) if each is None else each for each in self.numbers))


def _trace(call: SubgraphCall) -> tuple[AtenGraph, dict[Node, int]]:
    """The graph, and the position of each of its inputs among the call's arguments."""
    positions = [at for at, arg in enumerate(call.args) if isinstance(arg, torch.Tensor)]
    tensors = tuple(call.args[position].detach() for position in positions)
    fixed = {i: tensors[i] for i, position in enumerate(positions) if position in call.weights}
    try:
        with torch.no_grad():
            with fast_paths.Unfused():
                program = torch.export.export(_WithNumbers(call.graph, call.args), tensors)
            graph = trace(program, fixed)
    except Exception as error:  # Tracing runs arbitrary operators' code, which raises anything.
        cause = "its arguments share memory, and " if share_memory(tensors) else ""
        raise Untraceable(cause + one_line(str(error), 200)) from error
    chains = (views_behind(output) for output in graph.outputs if isinstance(output, Node))
    if any(views and base in graph.updates.values() for views, base in chains):
        raise Untraceable("it returns a view of an argument that it writes to")
    for node in graph.operations:
        node.meta["nn_module_stack"] = {"": (call.module, "")}
    return graph, {node: positions[index] for node, index in graph.inputs.items()}


def _shared_views(graph: AtenGraph) -> dict[Node, str]:
    """The views that stay in PyTorch so that results share memory: later code may write to one."""
    outputs = (output for output in graph.outputs if isinstance(output, Node))
    chains = [views_behind(output) for output in outputs if output not in graph.constants]
    owners = Counter([*graph.inputs, *(base for _, base in chains)])
    reason = "it is a view that the model's Python code may write through"
    return {view: reason for views, base in chains if owners[base] > 1 for view in views}
