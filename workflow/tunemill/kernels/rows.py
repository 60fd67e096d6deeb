"""Expressions with reductions along one axis: softmax, the norms, sums and means."""

from math import prod

from tunemill.kernels.kernel import FusedKernel, dimensions

KEEP = "keep"
"""A step whose row is stored, because it is costly and read more than once."""


class Rows(FusedKernel):
    """`shape` is `[outer][length][inner]`. The epilogue is the whole computation."""

    FAMILY = "rows"

    purpose: str
    reduced: bool
    """The output has one element for each row."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        outer, length, inner = self.shape
        return outer, 1 if self.reduced else length, inner

    @property
    def title(self) -> str:
        outer, length, inner = self.shape
        return f"{self.purpose}_{dimensions(outer, length, *[inner] * (inner > 1))}"

    @property
    def flops(self) -> int:
        return prod(self.shape) * self.epilogue.operations
