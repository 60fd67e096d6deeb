"""A 1x1 convolution and the depthwise one after it, whose wide middle never leaves the cache.

    parallel for each strip of output lines and panel of channels:
        expanded[the lines it reads][w][panel] = expansion(left . weight)     # in register tiles
        for each line of the strip: the window's loop nest, over `expanded`

Neighbouring strips both compute the lines between them.
"""

import math
from functools import partial

import numpy as np
from tvm import te, tirx

from tunemill.backends.cpu import tiles
from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest
from tunemill.backends.cpu.passes.prefetch import prefetch_weights
from tunemill.kernels.access import Access
from tunemill.kernels.expression import Expression
from tunemill.kernels.kernel import Choice, Knobs, ceil_div, dimensions, unique
from tunemill.kernels.product import panel_width
from tunemill.kernels.sliding import Pair
from tunemill.kernels.window import Window
from tunemill.targets.target import Cpu

_STRIP_BYTES = 256 * 1024


class Expansion(Window):
    """The operands are `left[1][pixel][k]`, `weight[1][k][c]` and `taps[kh][kw][c]`."""

    FAMILY = "expansion"

    image: Pair
    """The height and width of the expanded image."""
    expansion: Expression
    """The 1x1 convolution's epilogue, over `[1][pixel][c]`."""

    @property
    def inputs(self) -> tuple[Access, ...]:
        return self.operands + self.expansion.operands + self.epilogue.operands

    @property
    def title(self) -> str:
        sizes = dimensions(*self.shape[1:3], *self.operands[1].shape[1:])
        return f"expand_depthwise{self.sliding.title}_{sizes}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        product = math.prod(self.operands[0].shape) * self.shape[3]
        return 2 * (product + math.prod(self.shape) * math.prod(self.sliding.kernel))

    def variants(self, cpu: Cpu) -> tuple[str, ...]:
        return tuple(
            f"panel{width}" for width in tiles.width_choices(self.image[1], self.shape[3], cpu)
        )

    def pack(self, variant: str, index: int, array: np.ndarray) -> np.ndarray:
        if index != 1:
            return array
        return tiles.pack_panels(array.reshape(self.operands[1].shape), panel_width(variant))

    def tensors(self, variant: str) -> list[te.Tensor]:
        (batch, _, _, channels), (height, breadth) = self.shape, self.image
        width, depth = panel_width(variant), self.operands[1].shape[1]
        left, taps = self.operands[0].placeholder("left"), self.operands[2].placeholder("taps")
        weight = te.placeholder((1, ceil_div(channels, width), depth, width), "float32", "weight")
        operands = self.expansion.placeholders("expansion")
        k = te.reduce_axis((0, depth), "k")

        def multiply(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            value = self.operands[0].read(left, 0, (n * height + h) * breadth + w, k.var)
            return te.sum(value * weight(0, c // width, k.var, c % width), k)

        def activate(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            position = (0, (n * height + h) * breadth + w, c)
            return self.expansion.evaluate(operands, position, dot(n, h, w, c))

        dot = te.compute((batch, *self.image, channels), multiply, "dot")
        expanded = te.compute(dot.shape, activate, "expanded")
        rest = self.slide(expanded, self.image, partial(self.operands[2].read, taps))
        return [left, weight, taps, *operands, *rest]

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        width, lines = panel_width(variant), self.shape[1]
        panels = self.shape[0] * ceil_div(self.shape[3], width)

        def cost(strip: int) -> float:
            """The lines that the busiest thread expands, and a charge for those it evicts."""
            read = self.sliding.tap(0, strip - 1, self.sliding.kernel[0] - 1) + 1
            rounds = ceil_div(panels * ceil_div(lines, strip), cpu.threads)
            evicted = 4 * read * self.image[1] * width / _STRIP_BYTES
            return rounds * min(read, self.image[0]) * (1 + 0.1 * evicted)

        strips = sorted(unique(*(ceil_div(lines, count) for count in range(1, 33))), key=cost)
        return super().knobs(variant, cpu) | {
            "rows": tiles.row_choices(self.image[1], self.shape[3], width, cpu)[:3],
            "strip": tuple(strips[:4]),
        }

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        width = panel_width(variant)
        n, h, w, c = nest.loops("out")
        strip, line = nest.split(h, choice["strip"])
        panel, column = nest.split(c, min(width, self.shape[3]))
        nest.sch.reorder(strip, panel, line, w, column)
        job = nest.parallel(n, strip, panel, enabled=self.flops > 8 * PARALLEL_WORK)
        self.schedule_line(nest, w, column, choice)

        if self.sliding.tap(0, 0, self.sliding.kernel[0] - 1) + 1 >= self.sliding.stride[0]:
            (_, line, w, column), _ = nest.place("expanded", job)
        else:
            # The window skips lines, and TVM 0.27 schedules no reduction that has gaps. So the
            # whole image is expanded first.
            n, line, w, c = nest.loops("expanded")
            panel, column = nest.split(c, min(width, self.shape[3]))
            nest.sch.reorder(panel, line, w, column)
            nest.parallel(n, panel, enabled=self.flops > 8 * PARALLEL_WORK)
        tile, row = nest.split(w, min(choice["rows"], nest.extent(w)))
        if not self.expansion.costly:
            nest.unroll(row)
        nest.vectorize(column, unroll=True)
        (k,) = nest.accumulate("dot", tile, unroll=4)
        prefetch_weights(nest, line, k, self.operands[1].shape[1] * width)
