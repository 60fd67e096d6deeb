"""Assemble a graph's scheduled kernels into the Relax module that the virtual machine runs."""

from base64 import b64decode
from collections.abc import Mapping, Sequence

import numpy as np
import tvm
from tvm import relax

from tunemill.backends.cpu.nonfinite import FILLER
from tunemill.compile.selection import Selected
from tunemill.extract.lowered import LoweredGraph
from tunemill.extract.operators import shape_of
from tunemill.extract.views import Buffer, Concatenation, ImportedWeight, InlineValues, View


class _Weights:
    """The constants that kernels read, packed once each and in the order of their use."""

    def __init__(self, imported: Sequence[np.ndarray]) -> None:
        self.arrays: list[np.ndarray] = []
        self._imported = imported
        self._numbers: dict[object, int] = {}

    def number(self, view: View, kernel: Selected, index: int) -> int:
        shape = tuple(map(int, kernel.function.params[index].shape))
        key = (view, kernel.variant, kernel.implementation.PRECISION, shape)
        if key not in self._numbers:
            flat = _elements(view.without_repeats(), self._imported)
            self._numbers[key] = len(self.arrays)
            self.arrays.append(kernel.implementation.pack(index, flat).reshape(shape))
        return self._numbers[key]

    def output(self, view: View) -> int:
        self.arrays.append(_elements(view, self._imported).reshape(view.shape))
        return len(self.arrays) - 1


def assemble(
    graph: LoweredGraph, kernels: Mapping[str, Selected], imported: Sequence[np.ndarray]
) -> tuple[tvm.IRModule, list[np.ndarray]]:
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
            for place, call in enumerate(graph.calls):
                buffers = kernels[call.task].function.params
                shapes = [tuple(map(int, buffer.shape)) for buffer in buffers]
                arguments = [
                    builder.emit(relax.TupleGetItem(packed, constants[place, index]))
                    if view.is_constant
                    else shaped(view.buffer, shapes[index])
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
                else shaped(view.buffer, view.shape)
                for view in graph.outputs
            ]
            output = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(output)
    return builder.get(), weights.arrays


def _elements(view: View, weights: Sequence[np.ndarray]) -> np.ndarray:
    """A constant's elements, made from the imported weights: flat, and in the view's order."""
    flat = np.ascontiguousarray(_load(view.buffer, weights)).reshape(-1)
    shape = [size for size, _ in view.modes]
    strides = [stride * flat.itemsize for _, stride in view.modes]
    offset = view.offset * flat.itemsize
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset, strides).reshape(-1)


def _load(buffer: Buffer, weights: Sequence[np.ndarray]) -> np.ndarray:
    source = buffer.source
    assert source is not None
    if isinstance(source, ImportedWeight):
        return weights[source.index]
    if isinstance(source, InlineValues):
        return np.frombuffer(b64decode(source.base64), buffer.dtype)
    if isinstance(source, Concatenation):
        return np.concatenate([_elements(part, weights) for part in source.parts])
    count, (groups, kh, kw, depth, columns) = source.count, source.weight.shape
    narrow = _elements(source.weight, weights).reshape(-1, count, kh, kw, depth, columns)
    wide = np.full((groups // count, kh, kw, count, depth, count, columns), FILLER)
    for index in range(count):
        wide[:, :, :, index, :, index] = narrow[:, index] + 0  # -0.0 + 0 is 0.0
    return wide
