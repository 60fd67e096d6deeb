"""Assemble a graph's scheduled kernels into the Relax module that the virtual machine runs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from tunemill.bundle.weights import bytes_of
from tunemill.compile.constants import elements
from tunemill.compile.selection import Selected
from tunemill.extract.lowered import LoweredGraph
from tunemill.extract.operators import shape_of
from tunemill.extract.views import Buffer, View


@dataclass(frozen=True)
class WeightNumbers:
    """Which of a segment's weights each constant is."""

    arguments: dict[tuple[int, int], int]
    """By the positions of the call and of the argument."""
    outputs: dict[View, int]


class _Weights:
    """The constants that kernels read, packed once each and in the order of their use."""

    def __init__(self, imported: Sequence[np.ndarray]) -> None:
        self.arrays: list[np.ndarray] = []
        self._imported = imported
        self._numbers: dict[object, int] = {}

    def number(self, view: View, kernel: Selected, index: int) -> int:
        parameter = kernel.function.params[index]
        key = (view, kernel.task.id, index)
        if key not in self._numbers:
            flat = elements(view.without_repeats(), self._imported)
            self._numbers[key] = self._add(kernel.implementation.argument(index, flat, parameter))
        return self._numbers[key]

    def output(self, view: View) -> int:
        return self._add(elements(view, self._imported).reshape(view.shape))

    def _add(self, array: np.ndarray) -> int:
        key = array.shape, array.dtype, hashlib.sha256(bytes_of(array).data).digest()
        if self._numbers.setdefault(key, len(self.arrays)) == len(self.arrays):
            self.arrays.append(array)
        return self._numbers[key]


def assemble(
    graph: LoweredGraph, kernels: Mapping[str, Selected], imported: Sequence[np.ndarray]
) -> tuple[tvm.IRModule, list[np.ndarray], WeightNumbers]:
    """`main(*inputs, weights)`, and the arrays of its `weights` tuple. `kernels` is by task id."""
    weights = _Weights(imported)
    constants = {
        (place, index): weights.number(view, kernels[call.task], index)
        for place, call in enumerate(graph.calls)
        for index, view in enumerate(call.inputs)
        if view.is_constant
    }
    returned = {view: weights.output(view) for view in graph.outputs if view.is_constant}

    builder = relax.BlockBuilder()
    functions = {
        task: builder.add_func(each.function.with_attr("global_symbol", each.symbol), each.symbol)
        for task, each in kernels.items()
    }
    inputs = [
        relax.Var(f"input{index}", relax.TensorType(view.shape, view.dtype))
        for index, view in enumerate(graph.inputs)
    ]
    types = [relax.TensorType(array.shape, array.dtype.name) for array in weights.arrays]
    packed = relax.Var("weights", relax.TupleType(types))
    values: dict[Buffer, relax.Var] = {
        v.buffer: x for v, x in zip(graph.inputs, inputs, strict=True)
    }

    def shaped(buffer: Buffer, shape: tuple[int, ...], dtype: str) -> relax.Var:
        if buffer.within is not None or dtype != buffer.dtype:
            whole, start = buffer.within or (buffer, 0)
            skipped = start * tvm.DataType(buffer.dtype).itemsize
            part = builder.emit(relax.op.memory.view(values[whole], shape, dtype, skipped))
            return builder.emit(relax.op.memory.ensure_zero_offset(part)) if skipped else part
        if shape_of(values[buffer]) != shape:
            values[buffer] = builder.emit(relax.op.reshape(values[buffer], shape))
        return values[buffer]

    with builder.function("main", [*inputs, packed], {"num_input": len(inputs)}):
        with builder.dataflow():
            for place, call in enumerate(graph.calls):
                buffers = kernels[call.task].function.params
                shapes = [tuple(map(int, buffer.shape)) for buffer in buffers]
                arguments = [
                    builder.emit(relax.TupleGetItem(packed, constants[place, index]))
                    if view.is_constant
                    else shaped(view.buffer, shapes[index], str(buffers[index].dtype))
                    for index, view in enumerate(call.inputs)
                ]
                outputs = zip(shapes[len(arguments) :], call.outputs, strict=True)
                types = [relax.TensorType(shape, buffer.dtype) for shape, buffer in outputs]
                value = builder.emit(relax.call_tir(functions[call.task], arguments, types))
                if len(types) == 1:
                    values[call.outputs[0]] = value
                    continue
                for index, buffer in enumerate(call.outputs):
                    values[buffer] = builder.emit(relax.TupleGetItem(value, index))
            results = [
                relax.TupleGetItem(packed, returned[view])
                if view.is_constant
                else shaped(view.buffer, view.shape, view.dtype)
                for view in graph.outputs
            ]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get(), weights.arrays, WeightNumbers(constants, returned)
