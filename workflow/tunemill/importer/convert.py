"""Converts a run of ATen operations into a builder's function."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tunemill.importer.builder import RelaxBuilder, Unsupported
from tunemill.importer.converters import CONVERTERS
from tunemill.importer.converters.registry import AtenCall, aten
from tunemill.importer.graph import AtenGraph, is_item, is_static, module_path
from tunemill.importer.tensor import Tensor

DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


class Conversion:
    """An operand that is neither constant nor converted here becomes an input of the function."""

    def __init__(self, graph: AtenGraph, builder: RelaxBuilder) -> None:
        self.graph = graph
        self.builder = builder
        self.inputs: list[Node] = []
        self.values: dict[Node, Any] = {}

    def convert(self, node: Node) -> None:
        """Raises `Unsupported` if the operator has to stay in PyTorch."""
        if is_item(node):
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        if node.target not in CONVERTERS:
            raise Unsupported("it has no converter")
        _check_types(node)
        self.builder.module_path = module_path(node)
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        args = [list(arg) if isinstance(arg, list | tuple) else arg for arg in args]
        result = CONVERTERS[node.target](AtenCall(self.builder, node), args, kwargs)

        example = node.meta.get("val")
        if isinstance(example, tuple | list):
            results = dict(enumerate(result if isinstance(result, list) else [result]))
            read = sorted({user.args[1] for user in node.users if user not in self.graph.constants})
            self.values[node] = {i: _conform(results.get(i), example[i]) for i in read}
        elif example is not None:
            self.values[node] = _conform(result, example)

    def _operand(self, node: Node) -> Tensor:
        if node in self.values:
            return self.values[node]
        if node in self.graph.constants:
            value = self.graph.constants[node]
            return self.builder.constant(value, literal=node not in self.graph.learned)
        example = node.meta["val"]
        self.inputs.append(node)
        self.values[node] = self.builder.input(example.shape, example.dtype)
        return self.values[node]


def _check_types(node: Node) -> None:
    operands = [read.meta.get("val") for read in node.all_input_nodes]
    results = [value for value in tree_leaves(node.meta.get("val")) if value is not None]
    for example in (*operands, *results):
        if not is_static(example):
            raise Unsupported("a shape or an argument depends on the data")
        if example.dtype not in DTYPES or example.layout != torch.strided:
            raise Unsupported(f"it works on {example.dtype} in {example.layout} layout")
    for argument in tree_leaves((node.args, node.kwargs)):
        if isinstance(argument, complex) or (isinstance(argument, int) and argument >= 2**63):
            raise Unsupported("it has a complex or an oversized number as an argument")
    if node.target is not aten.cat.default and any(x.numel() == 0 for x in operands):
        raise Unsupported("an operand is empty")


def _conform(result: Tensor | None, example: torch.Tensor) -> Tensor:
    if result is None:
        raise Unsupported("one of its secondary results is used")
    if result.shape != tuple(example.shape):
        raise Unsupported(f"Relax gives shape {result.shape} for {tuple(example.shape)}")
    return result.to(example.dtype)
