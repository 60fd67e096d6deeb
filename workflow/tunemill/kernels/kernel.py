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
from tunemill.support.records import Value, is_empty

Precision = Literal["float32", "bfloat16", "int8"]


class Kernel(Value):
    """What one kernel computes, without its weights' values. Equal kernels are one task."""

    FAMILY: ClassVar[str]

    precision: Precision = Field(default="float32", exclude_if=lambda given: given == "float32")
    """The number type in which it multiplies. The default leaves its operands as they are."""
    weight_limit: int = Field(default=0, exclude_if=is_empty)
    """The largest magnitude of its int8 weights, if it has any."""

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
    """A kernel whose output is an elementwise expression of its result."""

    shape: tuple[int, ...]
    """The axes of the output, and of the epilogue's operands."""
    operands: tuple[Access, ...]
    epilogue: Expression
    narrowed: Expression | None = Field(default=None, exclude_if=is_empty)
    """A second output, for the readers that take a narrower type. Its `result` is the first one,
    and its operands have one axis, which runs over the whole output."""

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """In the order of their operands among the inputs."""
        return (self.epilogue, self.narrowed) if self.narrowed else (self.epilogue,)

    @property
    def inputs(self) -> tuple[Access, ...]:
        return self.operands + tuple(x for each in self.expressions for x in each.operands)

    @property
    def quantizes(self) -> bool:
        return any(step.op == "saturate" for each in self.expressions for step in each.steps)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [self.output_shape] * (2 if self.narrowed else 1)

    @property
    def bytes(self) -> int:
        stored = filter(None, (self.epilogue, self.narrowed))
        output = prod(self.output_shape) * sum(DataType(each.dtype).itemsize for each in stored)
        return output + sum(access.size * DataType(access.dtype).itemsize for access in self.inputs)


def dimensions(*sizes: int) -> str:
    return "x".join(map(str, sizes))
