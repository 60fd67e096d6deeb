"""Elementwise kernels that no producer could absorb, and concatenation and padding."""

import math

from tunemill.kernels.kernel import FusedKernel, dimensions


class Pointwise(FusedKernel):
    """The result is the operands, each laid at its corner of the output, and `fill` elsewhere."""

    FAMILY = "pointwise"

    corners: tuple[tuple[int, ...], ...] = ()
    fill: str | None = None

    @property
    def title(self) -> str:
        if self.operands:
            kind = "concat" if self.fill is None else "pad"
        else:
            kind = self.epilogue.steps[-1].op if self.epilogue.operations else "copy"
        return f"{kind}_{dimensions(*self.shape)}"

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * self.epilogue.operations
