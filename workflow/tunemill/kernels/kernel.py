"""The contract of a kernel family."""

from abc import abstractmethod
from math import prod
from typing import Any, ClassVar

import numpy as np
from tvm import DataType, te, tirx

from tunemill.arithmetic.formula import expand_with_lets
from tunemill.backends.cpu.nest import Nest
from tunemill.kernels.access import Access
from tunemill.kernels.expression import Expression
from tunemill.support.records import Value
from tunemill.targets.target import Cpu

Knobs = dict[str, tuple[Any, ...]]
"""The values that each schedule decision may take. The first is the default."""

Choice = dict[str, Any]

OWN_KERNEL = "tunemill.kernel"
"""The attribute of a function that goes through our TIR pipeline rather than TVM's."""


class Kernel(Value):
    """What one kernel computes, without its weights' values. Equal kernels are one task."""

    FAMILY: ClassVar[str]

    @property
    def identity(self) -> str:
        """A canonical description: the same text on every machine and in every release.

        Declare a later field with `exclude_if=is_empty`, so that kernels without it keep their ids.
        """
        return self.model_dump_json()

    @property
    @abstractmethod
    def title(self) -> str:
        """A name for people, which is also a valid symbol."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def inputs(self) -> tuple[Access, ...]: ...

    @property
    @abstractmethod
    def bytes(self) -> int: ...

    @abstractmethod
    def function(self, variant: str) -> tirx.PrimFunc:
        """The unscheduled kernel. Its arguments are the inputs, then the outputs."""

    @abstractmethod
    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None: ...

    def variants(self, cpu: Cpu) -> tuple[str, ...]:
        """The most promising one first."""
        return ("plain",)

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        return {}

    def direct_tensors(self, variant: str) -> list[te.Tensor] | None:
        """For a variant that spreads an infinity or a NaN: the same computed without that."""
        return None

    def pack(self, variant: str, index: int, array: np.ndarray) -> np.ndarray:
        """The flat array of an input, rearranged as the variant takes it."""
        return array


class FusedKernel(Kernel):
    """A kernel with one output, which is an elementwise expression of its result."""

    shape: tuple[int, ...]
    """The axes of the output, and of the epilogue's operands."""
    operands: tuple[Access, ...]
    epilogue: Expression

    @property
    def inputs(self) -> tuple[Access, ...]:
        return self.operands + self.epilogue.operands

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def bytes(self) -> int:
        output = prod(self.output_shape) * DataType(self.epilogue.dtype).itemsize
        return output + sum(access.size * DataType(access.dtype).itemsize for access in self.inputs)

    @abstractmethod
    def tensors(self, variant: str) -> list[te.Tensor]:
        """The inputs, then the output, which is named `out`."""

    def function(self, variant: str) -> tirx.PrimFunc:
        return function_of(self.tensors(variant)).with_attr(OWN_KERNEL, self.FAMILY)


def function_of(tensors: list[te.Tensor]) -> tirx.PrimFunc:
    function = te.create_prim_func(tensors)
    return function.with_body(expand_with_lets(function.body))


def dimensions(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def unique(*values: Any) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
