"""One graph of a fuser log, rebuilt as a TorchScript function and as a plain module."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tunemill.errors import TunemillError
from tunemill.models.sources.base import Call

SCALARS = {"IntType": 2, "FloatType": 0.5, "NumberType": 0.5, "BoolType": True}
"""A log records no scalar input's value. These are small, but neither 0 nor 1."""
LARGEST_INTEGER = 9

_DEVICE = re.compile(r'(device=|: Device = prim::Constant\[value=")cuda(:\d+)?')
_SOURCE_LINE = re.compile(r"(, scope: .*| # .*)$", re.MULTILINE)
_PRINTED_TENSOR = re.compile(
    r"prim::Constant\[value=(?:\{([^{}]*)\}|([^\[\]\"]*)\[ \w+Type\{[\d,]*\} \]|<Tensor>)\]"
)


class ScriptGraph:
    """Graphs that were recorded on a GPU are rebuilt for the CPU."""

    def __init__(self, text: str) -> None:
        if not hasattr(torch._C, "parse_ir"):
            raise TunemillError(
                f"PyTorch {torch.__version__} cannot read TorchScript graphs; install torch 2.14"
            )
        text = _DEVICE.sub(r"\1cpu", _SOURCE_LINE.sub("", text))
        # PyTorch 2.14 cannot parse the way in which it prints small tensors.
        printed = [scalar or small for scalar, small in _PRINTED_TENSOR.findall(text)]
        text = _PRINTED_TENSOR.sub("prim::Constant[value=<Tensor>]", text)
        try:
            self.graph = torch._C.parse_ir(text, parse_tensor_constants=True)
        except (RuntimeError, IndexError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise TunemillError(f"PyTorch cannot parse the graph: {cause}") from error
        self._fill_constants(printed)
        self.types = [value.type() for value in self.graph.inputs()]

    def function(self) -> Any:
        """For TorchScript's own executors, which profile the shapes afresh."""
        graph = self.graph.copy()
        if len(list(graph.outputs())) > 1:
            graph.makeMultiOutputIntoTuple()
        torch._C._jit_pass_erase_shape_information(graph)
        return torch._C._create_function_from_graph("subgraph", graph)

    def module(self) -> fx.GraphModule:
        """The same operators as calls from Python, which torch.export and Inductor can trace."""
        root, graph = torch.nn.Module(), fx.Graph()
        values: dict[str, Any] = {
            value.debugName(): graph.placeholder(f"input{index}")
            for index, value in enumerate(self.graph.inputs())
        }
        for node in self.graph.nodes():
            operands = [values[value.debugName()] for value in node.inputs()]
            results = _translate(node, operands, graph, root)
            values.update(
                zip((value.debugName() for value in node.outputs()), results, strict=True)
            )
        outputs = tuple(values[value.debugName()] for value in self.graph.outputs())
        graph.output(outputs if len(outputs) > 1 else outputs[0])
        return fx.GraphModule(root, graph).eval()

    def example(self, index: int) -> Call:
        """Inputs of both signs, unless the graph takes a root or a logarithm of them."""
        signed = [_random_input(kind, signed=True) for kind in self.types]
        results = self.module()(*signed)
        outputs = results if isinstance(results, tuple) else (results,)
        if all(torch.as_tensor(output).isfinite().all() for output in outputs):
            return Call(tuple(signed))
        return Call(tuple(_random_input(kind, signed=False) for kind in self.types))

    def with_recorded_strides(self, arguments: Sequence[Any]) -> list[Any]:
        """A tensor stays as it is if the recorded strides are an expansion that would change it."""
        strided = list(arguments)
        for index, kind in enumerate(self.types):
            if kind.kind() == "TensorType":
                tensor = _restrided(arguments[index], kind.strides())
                strided[index] = tensor if tensor.equal(arguments[index]) else arguments[index]
        return strided

    def _fill_constants(self, printed: list[str]) -> None:
        """The log leaves large constants out. Positive numbers suit any of them, even variances."""
        constants = self.graph.findAllNodes("prim::Constant")
        tensors = [node for node in constants if node.output().type().kind() == "TensorType"]
        tensors = [node for node in tensors if node.hasAttribute("value")]
        generator = torch.Generator().manual_seed(0)
        for node, numbers in zip(tensors, printed, strict=True):
            shape, dtype = _shape_and_dtype(node.output().type())
            if len(numbers.split()) == math.prod(shape):
                values = [float(number) for number in numbers.split()]
                tensor = torch.tensor(values, dtype=torch.float64).reshape(shape)
            elif dtype.is_floating_point or dtype == torch.bool:
                tensor = 0.5 + torch.rand(shape, generator=generator)
            else:
                tensor = torch.randint(1, LARGEST_INTEGER + 1, shape, generator=generator)
            node.t_("value", tensor.to(dtype))


def _translate(node: Any, operands: list[Any], graph: fx.Graph, root: torch.nn.Module) -> list[Any]:
    kind, count = node.kind(), node.outputsSize()
    if kind == "prim::Constant":
        constant = node.output().toIValue()
        if not isinstance(constant, torch.Tensor):
            return [constant]
        name = f"constant{node.output().unique()}"
        root.register_buffer(name, constant)
        return [graph.get_attr(name)]
    if kind in ("prim::ListConstruct", "prim::TupleConstruct"):
        return [operands if kind == "prim::ListConstruct" else tuple(operands)]
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        result = operands[0]
    elif kind == "prim::ConstantChunk":
        result = graph.call_function(torch.chunk, (operands[0], node.i("chunks"), node.i("dim")))
    else:
        result = _call_operator(node, operands, graph)
        if count == 1:
            return [result]
    return [graph.call_function(operator.getitem, (result, index)) for index in range(count)]


def _call_operator(node: Any, operands: list[Any], graph: fx.Graph) -> fx.Node:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        raise TunemillError(f"the graph holds {node.kind()}, which is no operator of this PyTorch")
    schema = torch._C.parse_schema(node.schema())
    overloads = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
    given = list(zip(schema.arguments, operands, strict=True))
    args = tuple(operand for argument, operand in given if not argument.kwarg_only)
    kwargs = {argument.name: operand for argument, operand in given if argument.kwarg_only}
    return graph.call_function(getattr(overloads, schema.overload_name or "default"), args, kwargs)


def _shape_and_dtype(kind: Any) -> tuple[list[int], torch.dtype]:
    if kind.sizes() is None or kind.dtype() is None:
        raise TunemillError(
            f"the log gives no sizes for a {kind}; record it with "
            'torch.jit.set_fusion_strategy([("STATIC", 2)])'
        )
    return kind.sizes(), kind.dtype()


def _random_input(kind: Any, signed: bool) -> Any:
    if kind.kind() in SCALARS:
        return SCALARS[kind.kind()]
    if kind.kind() != "TensorType":
        raise TunemillError(f"cannot make up an input of type {kind}")
    shape, dtype = _shape_and_dtype(kind)
    if dtype.is_floating_point or dtype.is_complex:
        values = (torch.randn(shape) if signed else 0.1 + 0.8 * torch.rand(shape)).to(dtype)
    elif dtype == torch.bool:
        values = torch.rand(shape) < 0.5
    else:  # never 0, which may be a divisor
        values = torch.randint(1, LARGEST_INTEGER + 1, shape).to(dtype)
    return _restrided(values, kind.strides())


def _restrided(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    if strides is None or tensor.numel() == 0:
        return tensor
    # An expanded axis, of stride 0, holds one value.
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    storage = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype)
    return storage.copy_(distinct).as_strided(tensor.shape, strides)
