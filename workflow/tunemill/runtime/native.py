"""Calls a native library's model, or one of its steps, on NumPy arrays or torch tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import numpy as np

from tunemill.errors import TunemillError
from tunemill.runtime.library import ALIGNMENT, Input, Library, Output
from tunemill.runtime.tensors import Array, dtype_name, numpy_dtype, to_numpy, to_torch

_CHEAPER_TO_COPY = 8192
"""Up to this many bytes, copying an array takes less time than asking NumPy for its address."""
_REMEMBERED_SHAPES = 512

Shape = tuple[int, ...]
Staged = tuple[np.ndarray, int] | None
"""A small array that a frame keeps, and its address. None for a large one."""


class NativeFunction:
    """The library checks shapes. The caller must have checked the inputs' number and dtypes."""

    def __init__(self, library: Library, step: str | None = None) -> None:
        model = library.c.tunemill_step(library.model, step.encode()) if step else library.model
        if not model:
            raise library.error()
        self._model = c_void_p(model)
        self._new_frame = functools.partial(_Frame, library, self._model)
        self._idle_frames: Callable[..., list[_Frame]]
        self._idle_frames = functools.lru_cache(_REMEMBERED_SHAPES)(lambda *shapes: [])

    def run(self, inputs: Sequence[Array], as_torch: bool) -> list[Array]:
        idle = self._idle_frames(*[value.shape for value in inputs])
        try:
            frame = idle.pop()
        except IndexError:
            frame = self._new_frame([tuple(value.shape) for value in inputs])
        outputs = frame.call(inputs, as_torch)
        idle.append(frame)
        return list(map(to_torch, outputs)) if as_torch else outputs


class NativeStep(NativeFunction):
    """Its inputs may come from PyTorch, whose global settings can change their dtypes."""

    def __init__(self, library: Library, step: str) -> None:
        super().__init__(library, step)
        signature = library.c.tunemill_describe(self._model).contents
        self._dtypes = [each.dtype.decode() for each in signature.inputs[: signature.input_count]]

    def run(self, inputs: Sequence[Array], as_torch: bool) -> list[Array]:
        for value, wanted in zip(inputs, self._dtypes, strict=True):
            if dtype_name(value.dtype) != wanted:
                raise TunemillError(
                    f"a compiled step takes {wanted}, and PyTorch gave it {value.dtype}; "
                    "call the bundle with the default dtype that it was exported under"
                )
        return super().run(inputs, as_torch)


class _Frame:
    """The C arguments of one call at a time, for one set of shapes."""

    def __init__(self, library: Library, model: c_void_p, shapes: Sequence[Shape]) -> None:
        signature = library.c.tunemill_describe(model).contents
        inputs, outputs = (Input * len(shapes))(), (Output * signature.output_count)()
        self._library, self._run = library, library.c.tunemill_run
        self._arguments = model, inputs, len(inputs), outputs, len(outputs)
        self._inputs: list[tuple[Input, Staged]] = []
        for argument, shape, info in zip(inputs, shapes, signature.inputs, strict=False):
            argument.dtype, argument.rank = info.dtype, len(shape)
            argument.shape = (c_int64 * len(shape))(*shape)
            self._inputs.append((argument, _staging(argument, shape, info.dtype.decode())))
        self._outputs: list[tuple[Output, Staged, Shape, np.dtype]] = []
        for number, argument in enumerate(outputs):
            info = signature.outputs[number]
            sizes = (c_int64 * info.rank)()
            if library.c.tunemill_output_shape(model, inputs, len(inputs), number, sizes):
                raise library.error()
            shape, dtype = tuple(sizes), info.dtype.decode()
            argument.bytes = math.prod(shape) * info.item_size
            staged = _staging(argument, shape, dtype)
            self._outputs.append((argument, staged, shape, numpy_dtype(dtype)))

    def call(self, inputs: Sequence[Array], as_torch: bool) -> list[np.ndarray]:
        copies = []  # they must outlive the call
        for (argument, staged), value in zip(self._inputs, inputs, strict=True):
            if as_torch:
                if value.is_contiguous() and not (value.is_neg() or value.is_conj()):
                    argument.data = value.data_ptr()
                    continue
                value = to_numpy(value)
            elif staged is not None:
                staged[0][...] = value
                argument.data = staged[1]
                continue
            copies.append(np.ascontiguousarray(value))
            argument.data = copies[-1].ctypes.data
        results = [
            _point_at_new(argument, shape, dtype) if staged is None else staged[0]
            for argument, staged, shape, dtype in self._outputs
        ]
        if self._run(*self._arguments):
            raise self._library.error()
        return [each.copy() if each.nbytes <= _CHEAPER_TO_COPY else each for each in results]


def _staging(argument: Any, shape: Shape, name: str) -> Staged:
    dtype = numpy_dtype(name)
    if math.prod(shape) * dtype.itemsize > _CHEAPER_TO_COPY:
        return None
    return _point_at_new(argument, shape, dtype), argument.data


def _point_at_new(argument: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Aligned, so that kernels write it in place."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    argument.data = address + -address % ALIGNMENT
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)
