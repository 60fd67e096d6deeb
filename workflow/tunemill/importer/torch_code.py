"""Writes the operators that stay in PyTorch as the list that `runtime.torch_step` runs."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tunemill.bundle.torch_code import Function, Instruction, TorchCode, code_file
from tunemill.bundle.weights import save_weights
from tunemill.errors import ModelError
from tunemill.importer.graph import callable_target, describe
from tunemill.runtime.tensors import to_numpy


def write_torch_segment(
    out: Path,
    name: str,
    inputs: Sequence[Node],
    operations: Sequence[Node],
    results: Sequence[Node],
    constants: Mapping[Node, Any],
) -> None:
    weights: list[torch.Tensor] = []
    main = _Encoder(weights, constants).function(inputs, operations, list(results))
    TorchCode(main=_in_traced_types(main, len(inputs), results)).write(code_file(out, name))
    save_weights(out, name, [to_numpy(weight) for weight in weights])


def _in_traced_types(main: Function, inputs: int, results: Sequence[Node]) -> Function:
    """Casts the results that were traced as float32, as kernels expect. In half precision some
    operators really return another dtype, as batch norm does for its running statistics."""
    instructions, returned = list(main.instructions), list(main.result)
    for index, node in enumerate(results):
        if getattr(node.meta.get("val"), "dtype", None) == torch.float32:
            args = [returned[index], {"torch": "float32"}]
            returned[index] = {"register": inputs + len(instructions)}
            instructions.append(Instruction(target="torch:ops.aten.to.dtype", args=args, kwargs={}))
    return Function(instructions=tuple(instructions), result=returned)


class _Encoder:
    def __init__(self, weights: list[torch.Tensor], constants: Mapping[Node, Any]) -> None:
        self.weights = weights
        self.constants = constants
        self.registers: dict[Node, int] = {}

    def function(self, inputs: Sequence[Node], operations: Sequence[Node], result: Any) -> Function:
        self.registers = {node: number for number, node in enumerate([*inputs, *operations])}
        instructions = []
        for node in operations:
            try:
                args = [self._value(arg) for arg in node.args]
                kwargs = {key: self._value(arg) for key, arg in node.kwargs.items()}
            except TypeError as error:
                raise ModelError("fail_import", f"{describe(node)}: {error}") from None
            instructions.append(Instruction(target=_target(node), args=args, kwargs=kwargs))
        return Function(instructions=tuple(instructions), result=self._value(result))

    def _value(self, value: Any) -> Any:
        match value:
            case Node() if value in self.registers:
                return {"register": self.registers[value]}
            case Node():
                return self._value(self.constants[value])
            case torch.Tensor() if value.layout == torch.strided and not value.is_quantized:
                return {"weight": self._weight(value)}
            case GraphModule():
                return {"function": self._branch(value).model_dump()}
            case tuple():
                return {"tuple": [self._value(item) for item in value]}
            case list():
                return [self._value(item) for item in value]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": str(value)}
            case complex():
                return {"complex": repr(value)}
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case None | bool() | int() | float() | str():
                return value
        kind = f"{value.layout} {value.dtype}" if torch.is_tensor(value) else type(value).__name__
        raise TypeError(f"a bundle cannot store its {kind} argument")

    def _weight(self, tensor: torch.Tensor) -> int:
        for index, stored in enumerate(self.weights):
            if stored is tensor:
                return index
        self.weights.append(tensor)
        return len(self.weights) - 1

    def _branch(self, module: GraphModule) -> Function:
        """The body of a control-flow operator, such as `torch.cond`."""
        graph = module.graph
        attributes = {
            node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")
        }
        operations = [node for node in graph.nodes if node.op == "call_function"]
        inputs, result = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        return _Encoder(self.weights, attributes).function(inputs, operations, result)


def _target(node: Node) -> str:
    target = callable_target(node)
    if isinstance(target, torch._ops.OpOverload):
        return f"torch:ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch:ops.higher_order.{target.name()}"
    return f"{target.__module__}:{target.__name__}"
