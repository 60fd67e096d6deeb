"""Imports TorchDynamo's subgraphs: for a model that torch.export refuses, and for the backend."""

import pickle
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.fx import GraphModule, Node

from tunemill.errors import ModelError
from tunemill.frontend.graph import AtenGraph, trace
from tunemill.frontend.importer import import_graph
from tunemill.frontend.partition import views_behind
from tunemill.records import write_atomically
from tunemill.runtime.bundle import MODEL_FILE
from tunemill.runtime.dynamo import SplitModel, share_memory
from tunemill.runtime.program import Fallback, Program, Subgraph
from tunemill.runtime.structure import Signature
from tunemill.text import one_line


class Untraceable(Exception):
    """A subgraph that PyTorch cannot turn into ATen operators. It stays in PyTorch whole."""


def import_split_model(
    model: torch.nn.Module,
    signature: Signature,
    examples: Sequence[Sequence[torch.Tensor]],
    refusal: str,
    out: Path,
) -> Program:
    """Every subgraph that the examples reach is imported."""
    write_atomically(out / MODEL_FILE, _pickled(model))
    calls: dict[str, tuple[GraphModule, list[Any], list[int]]] = {}

    def record(module: GraphModule, key: str, args: Sequence[Any]) -> Any:
        if key not in calls:
            weights = [i for i, arg in enumerate(args) if id(arg) in split.weight_names]
            kept = [arg if i in weights else _snapshot(arg) for i, arg in enumerate(args)]
            calls[key] = module, kept, weights
        return module(*args)

    split = SplitModel(out, signature, record)
    versions = [tensor._version for tensor in split.weights]
    try:
        for inputs in examples:
            split([tensor.clone() for tensor in inputs])
    except Exception as error:  # The model's own code runs here, and may raise anything.
        reason = f"neither torch.export nor TorchDynamo takes the model: {one_line(str(error))}"
        raise ModelError("fail_import", reason) from error
    changing = {id(w) for w, old in zip(split.weights, versions, strict=True) if w._version != old}

    subgraphs: list[Subgraph] = []
    untraceable = []
    breaks = [Fallback(operator="Python code", module="", reason=refusal)]
    for key, (module, args, weights) in calls.items():
        fixed = [position for position in weights if id(args[position]) not in changing]
        try:
            subgraphs.append(import_subgraph(module, args, fixed, out, key, f"g{len(subgraphs)}_"))
        except Untraceable as error:
            untraceable.append(key)
            nodes = (node for node in module.graph.nodes if node.op.startswith("call_"))
            names = (getattr(node.target, "__name__", node.target) for node in nodes)
            breaks += [Fallback(operator=name, module="", reason=str(error)) for name in names]
    return Program(
        signature=signature,
        graph=None,
        subgraphs=tuple(subgraphs),
        untraceable=tuple(untraceable),
        graph_breaks=tuple(breaks),
    )


def import_subgraph(
    module: GraphModule,
    args: Sequence[Any],
    weights: Collection[int],
    out: Path,
    key: str = "",
    prefix: str = "",
) -> Subgraph:
    """For these shapes and numbers, with the arguments at the positions in `weights` built in."""
    positions = [position for position, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    graph = _trace(module, args, positions, weights)
    position_of = {node: positions[index] for node, index in graph.inputs.items()}
    tensors = [output for output in graph.outputs if isinstance(output, Node)]
    examples = [args[position].detach() for position in position_of.values()]
    outputs = [*graph.updates.values(), *tensors]
    return Subgraph(
        key=key,
        graph=import_graph(graph, outputs, examples, out, prefix, _shared_views(graph, tensors)),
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


def _trace(
    module: GraphModule, args: Sequence[Any], positions: list[int], weights: Collection[int]
) -> AtenGraph:
    tensors = tuple(args[position].detach() for position in positions)
    fixed = {i: tensors[i] for i, position in enumerate(positions) if position in weights}
    try:
        with torch.no_grad():
            graph = trace(torch.export.export(_WithNumbers(module, args), tensors), fixed)
    except Exception as error:  # Tracing runs arbitrary operators' code, which raises anything.
        cause = "its arguments share memory, and " if share_memory(tensors) else ""
        raise Untraceable(cause + one_line(str(error), 200)) from error
    chains = (views_behind(output) for output in graph.outputs if isinstance(output, Node))
    if any(views and base in graph.updates.values() for views, base in chains):
        raise Untraceable("it returns a view of an argument that it writes to")
    return graph


def _shared_views(graph: AtenGraph, outputs: list[Node]) -> dict[Node, str]:
    """Results that share memory must go on sharing it: later code may write through one."""
    chains = [views_behind(output) for output in outputs if output not in graph.constants]
    owners = Counter([*graph.inputs, *(base for _, base in chains)])
    reason = "it is a view that the model's Python code may write through"
    return {view: reason for views, base in chains if owners[base] > 1 for view in views}


def _snapshot(arg: Any) -> Any:
    return arg.detach().clone() if isinstance(arg, torch.Tensor) else arg


def _pickled(model: torch.nn.Module) -> bytes:
    """Code that is not installed, such as the user's own file, goes into the pickle itself."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if _is_loose(name, module):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return cloudpickle.dumps(model)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            reason = (
                "torch.export refuses the model, and it cannot be pickled for TorchDynamo: "
                f"{one_line(str(error))}"
            )
            raise ModelError("fail_import", reason) from error


def _is_loose(name: str, module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    file = Path(attributes.get("__file__") or "")
    return (
        attributes.get("__name__") == name
        and name.partition(".")[0] not in ("tunemill", "torch", *sys.stdlib_module_names)
        and file.is_absolute()
        and file.suffix == ".py"
        and not {"site-packages", "dist-packages"} & set(file.parts)
    )
