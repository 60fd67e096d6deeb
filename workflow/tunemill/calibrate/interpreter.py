"""Runs a lowered graph kernel by kernel, so that another mix of types builds only its new ones."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tunemill.backends.cpu.build import build_kernel
from tunemill.backends.spaces import kernel_of, task_of
from tunemill.bundle.weights import ALIGNMENT, open_weights
from tunemill.compile.constants import elements
from tunemill.compile.selection import Selected, select
from tunemill.config.target import TargetConfig
from tunemill.extract.lowered import LoweredGraph
from tunemill.extract.views import Buffer, ImportedWeight, View
from tunemill.importer.legalize import TVM_ERRORS
from tunemill.importer.segments import RelaxSegment
from tunemill.kernels.tasks import Task
from tunemill.kernels.variant import Variant
from tunemill.runtime.tvm_tensors import to_tvm
from tunemill.targets.instructions import why_not_here
from tunemill.targets.resolve import resolve_target
from tunemill.targets.target import Target

Observer = Callable[[Buffer, np.ndarray], None]
"""Is given the bytes of each input, and of each buffer that a kernel has just written."""


@dataclass(frozen=True)
class _Built:
    selected: Selected
    function: tvm_ffi.Function
    parameters: list[tuple[tuple[int, ...], np.dtype]]


class KernelCache:
    """Each task is built once. A packed weight is kept for as long as some interpreter uses it."""

    def __init__(self, target: Target) -> None:
        self._target = _for_this_machine(target)
        self._built: dict[str, _Built] = {}
        self.packed: weakref.WeakValueDictionary[Hashable, np.ndarray]
        self.packed = weakref.WeakValueDictionary()

    def built(self, task: Task) -> _Built:
        if task.id not in self._built:
            try:
                self._built[task.id] = self._build(task, must_build=False)
            except TVM_ERRORS:
                self._built[task.id] = self._build(task, must_build=True)
        return self._built[task.id]

    def _build(self, task: Task, must_build: bool) -> _Built:
        task = task_of(kernel_of(task), self._target)
        # Winograd's method takes longer to build and to pack for than it would save here.
        direct = next(name for name in task.variants if Variant.named(name).method == "direct")
        selected = select(task, self._target, None, direct, must_build=must_build)
        module = build_kernel(tvm.IRModule({"main": selected.function}), self._target)
        buffers = selected.function.params
        parameters = [(tuple(map(int, b.shape)), np.dtype(str(b.dtype))) for b in buffers]
        return _Built(selected, module["main"], parameters)


def _for_this_machine(target: Target) -> Target:
    """A kernel spells its arithmetic out, so it gives the same numbers without the instructions
    that this processor lacks."""
    if why_not_here(target) is None:
        return target
    host = resolve_target(TargetConfig())
    assert target.cpu is not None and host.cpu is not None
    shared = tuple(feature for feature in target.cpu.features if feature in host.cpu.features)
    return host.model_copy(update={"cpu": target.cpu.model_copy(update={"features": shared})})


class Interpreter:
    def __init__(self, graph: LoweredGraph, segment: RelaxSegment, cache: KernelCache) -> None:
        self._graph, self._cache = graph, cache
        self._weights = segment.weights()
        self._file, self._index = open_weights(segment.folder, segment.name)
        self._kernels = [cache.built(graph.tasks[call.task]) for call in graph.calls]
        self._constants = {
            (place, index): self._packed(view, self._kernels[place].selected, index)
            for place, call in enumerate(graph.calls)
            for index, view in enumerate(call.inputs)
            if view.is_constant
        }
        self._last_uses = {
            _whole(view.buffer)[0]: place
            for place, call in enumerate(graph.calls)
            for view in call.inputs
        } | {_whole(view.buffer)[0]: len(graph.calls) for view in graph.outputs}

    def run(self, inputs: Sequence[np.ndarray], observe: Observer | None) -> list[np.ndarray]:
        memory: dict[Buffer, np.ndarray] = {}

        def array(buffer: Buffer, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            whole, start = _whole(buffer)
            if whole not in memory:
                memory[whole] = _aligned_bytes(whole.size * np.dtype(whole.dtype).itemsize)
            return np.ndarray(shape, dtype, memory[whole], start * np.dtype(whole.dtype).itemsize)

        for view, value in zip(self._graph.inputs, inputs, strict=True):
            array(view.buffer, view.shape, view.dtype)[...] = value
            if observe:
                observe(view.buffer, memory[view.buffer])
        for place, (call, kernel) in enumerate(zip(self._graph.calls, self._kernels, strict=True)):
            buffers = [*(view.buffer for view in call.inputs), *call.outputs]
            arguments = [
                self._constants[place, index] if buffer.source else array(buffer, *parameter)
                for index, (buffer, parameter) in enumerate(
                    zip(buffers, kernel.parameters, strict=True)
                )
            ]
            kernel.function(*map(to_tvm, arguments))
            for buffer in call.outputs if observe else ():
                observe(buffer, memory[buffer])  # type: ignore[misc]
            for whole, _ in map(_whole, buffers):
                if self._last_uses.get(whole) == place:
                    memory.pop(whole, None)
        return [
            elements(view, self._weights).reshape(view.shape).copy()
            if view.is_constant
            else array(view.buffer, view.shape, view.dtype).copy()
            for view in self._graph.outputs
        ]

    def _packed(self, view: View, kernel: Selected, index: int) -> np.ndarray:
        parameter = kernel.function.params[index]
        form = kernel.variant, str(parameter.dtype), tuple(map(int, parameter.shape))
        key = self._recipe(view), form
        if (packed := self._cache.packed.get(key)) is None:
            flat = elements(view.without_repeats(), self._weights)
            packed = _aligned(kernel.implementation.argument(index, flat, parameter))
            self._cache.packed[key] = packed
        return packed

    def _recipe(self, part: Any) -> Any:
        """How a constant is made, without the buffers' numbers, which differ between graphs."""
        if isinstance(part, ImportedWeight):
            return self._file, self._index.tensors[part.index].offset
        if isinstance(part, View):
            buffer = part.buffer
            return self._recipe(buffer.source), buffer.size, buffer.dtype, part.offset, part.axes
        if is_dataclass(part):
            return type(part), *(self._recipe(getattr(part, each.name)) for each in fields(part))
        return tuple(map(self._recipe, part)) if isinstance(part, tuple) else part


def _whole(buffer: Buffer) -> tuple[Buffer, int]:
    return buffer.within or (buffer, 0)


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.flags.carray and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = np.ndarray(array.shape, array.dtype, _aligned_bytes(array.nbytes))
    copy[...] = array
    return copy
