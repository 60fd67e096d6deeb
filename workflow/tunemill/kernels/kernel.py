"""What a kernel computes. How it is computed is up to a backend."""

import hashlib
from abc import abstractmethod
from math import prod
from typing import ClassVar, Literal

from pydantic import Field
from tvm import DataType

from tunemill.kernels.access import Access
from tunemill.kernels.expression import Expression
from tunemill.kernels.tasks import WORKLOAD_VERSION
from tunemill.support.records import Value

Precision = Literal["float32", "bfloat16", "int8"]


class Kernel(Value):
    """What one kernel computes, without its weights' values. Equal kernels are one task."""

    FAMILY: ClassVar[str]

    precision: Precision = Field(default="float32", exclude_if=lambda given: given == "float32")
    """The number type in which it multiplies. The default leaves its operands as they are."""

    @property
    def identity(self) -> str:
        """A canonical description: the same text on every machine and in every release.

        Declare a later field with `exclude_if=is_empty`, so that kernels without it keep their ids.
        """
        return self.model_dump_json()

    @property
    def task_id(self) -> str:
        text = f"{WORKLOAD_VERSION} {self.FAMILY} {self.identity}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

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
    def output_shapes(self) -> list[tuple[int, ...]]: ...

    @property
    @abstractmethod
    def bytes(self) -> int:
        """The size of its inputs and outputs."""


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
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [self.shape]

    @property
    def bytes(self) -> int:
        output = prod(self.output_shapes[0]) * DataType(self.epilogue.dtype).itemsize
        return output + sum(access.size * DataType(access.dtype).itemsize for access in self.inputs)


def dimensions(*sizes: int) -> str:
    return "x".join(map(str, sizes))
