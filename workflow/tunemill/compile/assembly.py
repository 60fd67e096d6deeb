"""Assemble a graph's scheduled kernels into the Relax module that the virtual machine runs."""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import relax, tirx

from tunemill.backends.spaces import kernel_of
from tunemill.compile.selection import Selected
from tunemill.extract.graph import Graph, Node
from tunemill.extract.operators import shape_of
from tunemill.extract.views import Buffer, View


def buffer_type(buffer: tirx.Buffer) -> relax.TensorType:
    return relax.TensorType([int(size) for size in buffer.shape], str(buffer.dtype))


class _Weights:
    """The constants that kernels read, packed once each and in the order of their use."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.types: list[relax.TensorType] = []
        self._numbers: dict[object, int] = {}

    def number(self, view: View, kernel: Selected, index: int) -> int:
        kind = buffer_type(kernel.function.params[index])
        shape = tuple(int(size) for size in kind.shape.values)
        key = (view, kernel.variant, shape)
        if key not in self._numbers:
            packed = kernel_of(kernel.task).pack(kernel.variant, index, view.array(repeats=False))
            self._numbers[key] = len(self.arrays)
            self.arrays.append(packed.reshape(shape))
            self.types.append(kind)
        return self._numbers[key]

    def output(self, view: View) -> int:
        self.arrays.append(view.array().reshape(view.shape))
        self.types.append(relax.TensorType(view.shape, view.dtype))
        return len(self.arrays) - 1


def assemble(
    graph: Graph, kernels: Mapping[Node, Selected]
) -> tuple[tvm.IRModule, list[np.ndarray]]:
    """`main(*inputs, weights)`, and the arrays of its `weights` tuple."""
    weights = _Weights()
    constants = {
        (node, index): weights.number(view, kernels[node], index)
        for node in graph.nodes
        for index, view in enumerate(node.views)
        if view.is_constant
    }
    returned = {view: weights.output(view) for view in graph.outputs if view.is_constant}

    builder = relax.BlockBuilder()
    functions = {
        symbol: builder.add_func(kernel.function.with_attr("global_symbol", symbol), symbol)
        for symbol, kernel in {kernel.symbol: kernel for kernel in kernels.values()}.items()
    }
    inputs = [
        relax.Var(f"input{index}", relax.TensorType(view.shape, view.dtype))
        for index, view in enumerate(graph.inputs)
    ]
    packed = relax.Var("weights", relax.TupleType(weights.types))
    values: dict[Buffer, relax.Var] = {
        v.buffer: x for v, x in zip(graph.inputs, inputs, strict=True)
    }

    def shaped(buffer: Buffer, shape: tuple[int, ...]) -> relax.Var:
        if buffer.within is not None:
            whole, start = buffer.within
            skipped = start * tvm.DataType(buffer.dtype).itemsize
            part = builder.emit(relax.op.memory.view(values[whole], shape, None, skipped))
            return builder.emit(relax.op.memory.ensure_zero_offset(part))
        if shape_of(values[buffer]) != shape:
            values[buffer] = builder.emit(relax.op.reshape(values[buffer], shape))
        return values[buffer]

    with builder.function("main", [*inputs, packed], {"num_input": len(inputs)}):
        with builder.dataflow():
            for node in graph.nodes:
                kernel, views = kernels[node], node.views
                buffers = kernel.function.params
                arguments = [
                    builder.emit(relax.TupleGetItem(packed, constants[node, index]))
                    if view.is_constant
                    else shaped(view.buffer, tuple(map(int, buffers[index].shape)))
                    for index, view in enumerate(views)
                ]
                types = [buffer_type(buffer) for buffer in buffers[len(views) :]]
                call = builder.emit(relax.call_tir(functions[kernel.symbol], arguments, types))
                if len(types) == 1:
                    values[node.outputs[0]] = call
                else:
                    values |= {
                        b: builder.emit(relax.TupleGetItem(call, i))
                        for i, b in enumerate(node.outputs)
                    }
            results = [
                relax.TupleGetItem(packed, returned[view])
                if view.is_constant
                else shaped(view.buffer, view.shape)
                for view in graph.outputs
            ]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get(), weights.arrays
