"""Depthwise convolution and pooling: each channel on its own, so channels are the vector.

parallel for each output row:
    for each tile of pixels and of channels:
        for kh:
            strip[pixels + kw - 1][channels] = one padded input row       # in registers
            acc[pixels][channels] += strip[pixels + kw] * weight[kh][kw]  # kw unrolled
        out[pixels][channels] = epilogue(acc)
"""

import math
from functools import partial
from typing import Literal

from tvm import te, tirx
from tvm.s_tir.schedule import LoopRV

from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest, lanes
from tunemill.importer.legalize import extreme_reducer
from tunemill.kernels.kernel import Choice, FusedKernel, Knobs, ceil_div, dimensions
from tunemill.kernels.sliding import Reader, Sliding
from tunemill.targets.target import Cpu

_WIDEST_UNROLLED = 15


class Window(FusedKernel):
    """The operands are `image[n][h][w][c]` and, for a convolution, `weight[kh][kw][c]`."""

    FAMILY = "window"

    sliding: Sliding
    reduction: Literal["sum", "max"]

    @property
    def title(self) -> str:
        kind = "depthwise" if len(self.operands) > 1 else f"{self.reduction}pool"
        return f"{kind}{self.sliding.title}_{dimensions(*self.shape[1:])}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        return len(self.operands) * math.prod(self.shape) * math.prod(self.sliding.kernel)

    def tensors(self, variant: str) -> list[te.Tensor]:
        inputs = [access.placeholder(f"input{i}") for i, access in enumerate(self.operands)]
        image, *weight = (partial(a.read, t) for a, t in zip(self.operands, inputs, strict=True))
        return [*inputs, *self.slide(image, self.operands[0].shape[1:3], *weight)]

    def slide(
        self, image: Reader, size: tuple[int, ...], weight: Reader | None = None
    ) -> list[te.Tensor]:
        """The epilogue's operands and the output."""
        sliding, (batch, _, _, channels) = self.sliding, self.shape
        fill = 0.0 if self.reduction == "sum" else -math.inf
        padded = te.compute(
            (batch, *sliding.reach, channels),
            lambda *position: sliding.read_padded(image, size, position, fill),
            "padded",
        )
        kh = te.reduce_axis((0, sliding.kernel[0]), "kh")
        kw = te.reduce_axis((0, sliding.kernel[1]), "kw")

        def accumulate(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            value = padded(n, sliding.tap(0, h, kh.var), sliding.tap(1, w, kw.var), c)
            if weight:
                value = value * weight(kh.var, kw.var, c)
            reduce = te.sum if self.reduction == "sum" else extreme_reducer(largest=True)
            return reduce(value, axis=[kh, kw])

        acc = te.compute(self.shape, accumulate, "acc")
        operands = self.epilogue.placeholders()
        out = te.compute(
            self.shape, lambda *at: self.epilogue.evaluate(operands, at, acc(*at)), "out"
        )
        return [*operands, out]

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        _, _, width, channels = self.shape
        most = min(cpu.vector_registers // 2, width)
        # Tiles that divide the row come first, and of those the ones nearest to a quarter of
        # the registers: enough independent sums, and room left for the strip.
        ideal = cpu.vector_registers / 4
        sizes = sorted(
            range(min(3, most), most + 1),
            key=lambda size: ceil_div(width, size) * size / width + 0.02 * abs(size - ideal),
        )
        return {
            "pixels": tuple(sizes[:4]),
            "channels_first": (False, True)[: 1 + (channels > lanes(cpu))],
        }

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        n, h, w, c = nest.loops("out")
        nest.parallel(n, h, enabled=self.flops > 4 * PARALLEL_WORK)
        self.schedule_line(nest, w, c, choice)

    def schedule_line(self, nest: Nest, w: LoopRV, c: LoopRV, choice: Choice) -> None:
        sch = nest.sch
        tile, pixel = nest.split(w, choice["pixels"])
        vector, lane = nest.split(c, min(nest.lanes, nest.extent(c)))
        outer = (vector, tile) if choice["channels_first"] else (tile, vector)
        sch.reorder(*outer, pixel, lane)
        sch.vectorize(lane)
        if not self.epilogue.costly:
            nest.unroll(pixel)
        kh, kw = nest.accumulate("acc", outer[-1])
        narrow = self.sliding.kernel[1] <= _WIDEST_UNROLLED
        if narrow:
            nest.unroll(kw)
        (*strip, lane), _ = nest.place("padded", kh if narrow else kw)
        nest.unroll(*strip)
        sch.vectorize(lane)
