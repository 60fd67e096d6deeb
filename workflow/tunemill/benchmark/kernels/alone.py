"""Kernels timed one at a time, on made-up inputs, by TVM's time evaluator."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm import tirx

from tunemill.backends.cpu.build import build_kernel
from tunemill.benchmark.kernels.in_model import InputShapes, kernel_time, kernels_of_call
from tunemill.benchmark.measurement import KernelTime
from tunemill.bundle.kernels import Argument, CompiledKernel
from tunemill.timing.device import Device
from tunemill.timing.inputs import POSITIVE_REALS, Range, random_array, value_range
from tunemill.timing.kernel_timers import Evaluator

Scalar = int | float


@dataclass(frozen=True)
class BoundKernel:
    """A function, and the arguments that it is called with."""

    facts: CompiledKernel
    function: tirx.PrimFunc
    arguments: tuple[Argument | Scalar, ...]

    @property
    def module(self) -> tvm.IRModule:
        return tvm.IRModule({"main": self.function.with_attr("global_symbol", "main")})

    def with_scalars_built_in(self) -> "BoundKernel":
        """TVM 0.27's cache flush assumes that every argument is a tensor."""
        given = zip(self.function.params, self.arguments, strict=True)
        scalars = {
            parameter: tirx.const(value, parameter.ty.dtype)
            for parameter, value in given
            if not isinstance(value, Argument)
        }
        if not scalars:
            return self
        return BoundKernel(self.facts, self.function.specialize(scalars), self.facts.arguments)

    @functools.cached_property
    def value_ranges(self) -> dict[int, Range]:
        """The values that are safe in each tensor, by its position."""
        tensors = {at: each for at, each in enumerate(self.arguments) if isinstance(each, Argument)}
        shapes = {self.function.params[at]: each.shape for at, each in tensors.items()}
        return {at: value_range(self.function, at, POSITIVE_REALS, shapes) for at in tensors}


def bundle_kernels(bundle: Path, shapes: InputShapes) -> list[BoundKernel]:
    """The kernels that a call with these inputs runs, as they were scheduled for the bundle."""
    kernels = kernels_of_call(bundle, shapes)
    modules = {
        segment: tvm.ir.load_json((bundle / f"{segment}.tir.json").read_text())
        for segment in {kernel.segment for kernel in kernels}
    }
    return [BoundKernel(k, modules[k.segment][k.name], k.arguments) for k in kernels]


def time_alone(
    kernel: BoundKernel, device: Device, evaluator: Evaluator | None = None
) -> KernelTime:
    built, values = build_kernel(kernel.module, device.target), example_values(kernel)

    def evaluate() -> list[float]:
        arguments = [device.tensor(x) if isinstance(x, np.ndarray) else x for x in values]
        module = device.load(built)
        return (evaluator or Evaluator()).bind(module, device.handle, arguments)()

    return kernel_time(kernel.facts, device.attempt(evaluate))


def example_values(kernel: BoundKernel) -> list[np.ndarray | Scalar]:
    generator = np.random.default_rng(0)
    return [
        random_array(generator, each.shape, each.dtype, kernel.value_ranges[position])
        if isinstance(each, Argument)
        else each
        for position, each in enumerate(kernel.arguments)
    ]
