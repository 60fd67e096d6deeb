"""Elementwise kernels that no producer could absorb, and concatenation and padding.

parallel for the outer axes:
    the last axis, in vectors
"""

import math

from tvm import te, tirx

from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest
from tunemill.kernels.kernel import Choice, FusedKernel, Knobs, dimensions
from tunemill.targets.target import Cpu

_LONGEST_RUN = 4096
"""A longer last axis is shared between threads."""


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

    def tensors(self, variant: str) -> list[te.Tensor]:
        parts = [access.placeholder(f"part{i}") for i, access in enumerate(self.operands)]
        operands = self.epilogue.placeholders()

        def compute(*position: tirx.Expr) -> tirx.Expr:
            return self.epilogue.evaluate(operands, position, self._join(parts, position))

        return [*parts, *operands, te.compute(self.shape, compute, "out")]

    def _join(self, parts: list[te.Tensor], position: tuple[tirx.Expr, ...]) -> tirx.Expr | None:
        def inner(number: int) -> list[tirx.Expr]:
            return [at - start for at, start in zip(position, self.corners[number], strict=True)]

        def reached(number: int) -> list[tirx.Expr]:
            corner = self.corners[number]
            return [at >= start for at, start in zip(position, corner, strict=True) if start]

        def search(first: int, end: int) -> tirx.Expr:
            """A binary search: TVM's time is more than quadratic in the depth of the branches."""
            if end - first == 1:
                return self.operands[first].read(parts[first], *inner(first))
            middle = (first + end) // 2
            later, earlier = search(middle, end), search(first, middle)
            return tirx.if_then_else(tirx.all(*reached(middle)), later, earlier)

        if not parts:
            return None
        if self.fill is None:
            return search(0, len(parts))
        inside = [at < size for at, size in zip(inner(0), self.operands[0].shape, strict=True)]
        fill = tirx.const(float(self.fill), parts[0].dtype)
        return tirx.if_then_else(tirx.all(*reached(0), *inside), search(0, 1), fill)

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        size = math.prod(self.shape)
        if size < PARALLEL_WORK // 8:
            return {}
        return {"parallel": (True, False) if size > PARALLEL_WORK else (False, True)}

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        *outer, last = nest.loops("out")
        if not outer or self.shape[-1] > _LONGEST_RUN:
            run, last = nest.split(last, min(self.shape[-1], _LONGEST_RUN // 4))
            outer.append(run)
        nest.parallel(*outer, enabled=choice.get("parallel", False))
        # A vector must not straddle two parts.
        edges = [corner[-1] for corner in self.corners]
        if self.fill is not None and self.operands[0].shape[-1] != self.shape[-1]:
            edges.append(self.operands[0].shape[-1])
        nest.vectorize(last, width=math.gcd(nest.lanes, *edges))
