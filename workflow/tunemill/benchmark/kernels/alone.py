"""Kernels timed one at a time, on made-up inputs, by TVM's time evaluator."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tunemill.backends.cpu.build import build_kernel
from tunemill.benchmark.device import Device
from tunemill.benchmark.kernels.in_model import kernel_time
from tunemill.benchmark.kernels.listing import InputShapes, kernels_of_call
from tunemill.benchmark.measurement import KernelTime
from tunemill.bundle.kernels import Argument, CompiledKernel

Scalar = int | float

SAFE_REALS = (0.1, 1.0)
"""Positive and of order one: no NaN from a root, and no slow denormals."""


@dataclass(frozen=True)
class Evaluator:
    """The settings of TVM's time evaluator."""

    number: int = 3
    repeat: int = 7
    min_repeat_ms: int = 5
    cpu_flush: bool = False

    @property
    def keywords(self) -> dict[str, Any]:
        if self.cpu_flush:
            # The flush comes before each repeat, so a second call in one would find a warm cache.
            flush = "cache_flush_cpu_non_first_arg"
            return {"number": 1, "repeat": self.repeat, "min_repeat_ms": 0, "f_preproc": flush}
        return {"number": self.number, "repeat": self.repeat, "min_repeat_ms": self.min_repeat_ms}


@dataclass(frozen=True)
class Kernel:
    """A function, and the arguments that it is called with."""

    facts: CompiledKernel
    function: tirx.PrimFunc
    arguments: tuple[Argument | Scalar, ...]

    @property
    def module(self) -> tvm.IRModule:
        return tvm.IRModule({"main": self.function.with_attr("global_symbol", "main")})

    def with_scalars_built_in(self) -> "Kernel":
        """TVM 0.27's cache flush takes every argument for a tensor."""
        given = zip(self.function.params, self.arguments, strict=True)
        scalars = {
            parameter: tirx.const(value, parameter.ty.dtype)
            for parameter, value in given
            if not isinstance(value, Argument)
        }
        if not scalars:
            return self
        return Kernel(self.facts, self.function.specialize(scalars), self.facts.arguments)

    @functools.cached_property
    def value_ranges(self) -> dict[int, tuple[Scalar, Scalar]]:
        """For each tensor, by position: the least value that is safe, and a bound above."""
        ranges: dict[int, tuple[Scalar, Scalar]] = {}
        for position, argument in enumerate(self.arguments):
            if not isinstance(argument, Argument):
                continue
            if "int" in argument.dtype:
                ranges[position] = _safe_range(self, self.function.params[position])
            else:
                ranges[position] = (0, 2) if argument.dtype == "bool" else SAFE_REALS
        return ranges


def bundle_kernels(bundle: Path, shapes: InputShapes | None = None) -> list[Kernel]:
    """As they were scheduled for the bundle."""
    kernels = kernels_of_call(bundle, shapes)
    modules = {
        segment: tvm.ir.load_json((bundle / f"{segment}.tir.json").read_text())
        for segment in {kernel.segment for kernel in kernels}
    }
    return [Kernel(k, modules[k.segment][k.name], k.arguments) for k in kernels]


def time_bundle(
    bundle: Path, device: Device, shapes: InputShapes | None = None
) -> list[KernelTime]:
    return [time_alone(kernel, device, Evaluator()) for kernel in bundle_kernels(bundle, shapes)]


def time_alone(kernel: Kernel, device: Device, evaluator: Evaluator) -> KernelTime:
    built = build_kernel(kernel.module, device.target)

    def evaluate() -> list[float]:
        values = [
            device.tensor(value) if isinstance(value, np.ndarray) else value
            for value in example_values(kernel)
        ]
        timer = device.load(built).time_evaluator("main", device.handle, **evaluator.keywords)
        return [seconds * 1e6 for seconds in timer(*values).results]

    return kernel_time(kernel.facts, device.attempt(evaluate))


def example_values(kernel: Kernel) -> Sequence[np.ndarray | Scalar]:
    generator = np.random.default_rng(0)

    def draw(position: int, argument: Argument) -> np.ndarray:
        low, high = kernel.value_ranges[position]
        sample: Any = generator.integers if isinstance(low, int) else generator.uniform
        values = sample(low, high, argument.shape)
        return np.asarray(values).astype(argument.dtype)

    return [
        draw(position, argument) if isinstance(argument, Argument) else argument
        for position, argument in enumerate(kernel.arguments)
    ]


def _safe_range(kernel: Kernel, parameter: tirx.Var) -> tuple[int, int]:
    """Indices stay within the axes that they index and divisors avoid zero. Others are zero."""

    def loads(expression: Any) -> list[Any]:
        found: list[Any] = []
        tvm_ffi.structural_walk(expression, (tvm.ir.TensorLoad, found.append))
        return found

    def reads_it(expression: Any) -> bool:
        return any(load.source.same_as(parameter) for load in loads(expression))

    def is_its_value(index: Any) -> bool:
        while isinstance(index, tirx.Cast | tirx.Min | tirx.Max):  # a cast or a clamp
            if isinstance(index, tirx.Cast):
                index = index.value
            else:
                index = index.a if reads_it(index.a) else index.b
        return isinstance(index, tvm.ir.TensorLoad) and index.source.same_as(parameter)

    function = kernel.function
    given = zip(function.params, kernel.arguments, strict=True)
    shapes = {buffer: each.shape for buffer, each in given if isinstance(each, Argument)}
    extents: list[int] = []
    divides = False

    def visit_access(buffer: Any, indices: Any) -> None:
        for index, extent in zip(indices, shapes.get(buffer, buffer.ty.shape), strict=False):
            if reads_it(index):
                known = is_its_value(index) and isinstance(extent, int | tirx.IntImm)
                extents.append(int(extent) if known else 1)

    def visit_division(division: Any) -> None:
        nonlocal divides
        divides = divides or reads_it(division.b)

    visitors = [
        (tvm.ir.TensorLoad, lambda load: visit_access(load.source, load.indices)),
        (tirx.BufferStore, lambda store: visit_access(store.buffer, store.indices)),
        ((tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod), visit_division),
    ]
    tvm_ffi.structural_walk(function.body, visitors)
    if divides:
        return 1, 2
    largest = np.iinfo(str(parameter.ty.dtype.dtype)).max
    return 0, min([*extents, largest]) if extents else 1
