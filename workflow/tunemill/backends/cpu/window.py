"""Depthwise convolution and pooling: channels are independent, so they are the vector axis.

parallel for each output row:
    for each tile of pixels and of channels:
        for kh:
            strip[pixels + kw - 1][channels] = one padded input row       # in registers
            acc[pixels][channels] += strip[pixels + kw] * weight[kh][kw]  # kw unrolled
        out[pixels][channels] = epilogue(acc)

With `job_axes`, the parallel loop also takes in one or both of the loops over tiles.
"""

import math
from functools import partial
from typing import ClassVar

from tvm import te, tirx
from tvm.s_tir.schedule import LoopRV

from tunemill.arithmetic.formula import Capture
from tunemill.arithmetic.narrow import per_word, to_float32
from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, ceil_div
from tunemill.importer.legalize import extreme_reducer
from tunemill.kernels.sliding import Reader
from tunemill.kernels.window import Window

_WIDEST_UNROLLED = 15


class CpuWindow(CpuImplementation):
    KERNEL: ClassVar[type[Window]] = Window
    kernel: Window

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output, as `[n][h][w][c]`."""
        return self.kernel.shape

    @property
    def dtype(self) -> str:
        """The type in which it computes. A max pool takes bytes as they are."""
        pools_bytes = self.kernel.reduction == "max" and "int8" in self.kernel.operands[0].dtype
        return self.kernel.operands[0].dtype if pools_bytes else "float32"

    def tensors(self) -> list[te.Tensor]:
        accesses = self.kernel.operands
        inputs = [access.placeholder(f"input{i}") for i, access in enumerate(accesses)]
        image, *weight = (partial(a.read, t) for a, t in zip(accesses, inputs, strict=True))

        def widened(*position: tirx.Expr) -> tirx.Expr:
            return Capture().hide(to_float32(image(*position)))

        read = widened if self.dtype == "float32" else image
        return [*inputs, *self.slide(read, accesses[0].shape[1:3], *weight)]

    def slide(
        self, image: Reader, size: tuple[int, ...], weight: Reader | None = None
    ) -> list[te.Tensor]:
        """The epilogue's operands and the output."""
        sliding, shape, epilogue = self.kernel.sliding, self.kernel.shape, self.kernel.epilogue
        if self.kernel.reduction == "sum":
            reduce, fill = te.sum, 0.0
        elif self.dtype == "float32":
            reduce, fill = extreme_reducer(largest=True), -math.inf
        else:
            reduce, fill = te.max, tirx.min_value(self.dtype)
        padded = te.compute(
            (shape[0], *sliding.reach, shape[3]),
            lambda *position: sliding.read_padded(image, size, position, fill),
            "padded",
        )
        kh = te.reduce_axis((0, sliding.kernel[0]), "kh")
        kw = te.reduce_axis((0, sliding.kernel[1]), "kw")

        def accumulate(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            value = padded(n, sliding.tap(0, h, kh.var), sliding.tap(1, w, kw.var), c)
            if weight:
                value = value * weight(kh.var, kw.var, c)
            return reduce(value, axis=[kh, kw])

        acc = te.compute(shape, accumulate, "acc")
        operands = epilogue.placeholders()
        out = te.compute(shape, lambda *at: epilogue.evaluate(operands, at, acc(*at)), "out")
        return [*operands, out]

    @property
    def is_parallel(self) -> bool:
        return jobs.is_worth_threads(self.kernel.flops / 4, self.cpu)

    def knobs(self) -> Knobs:
        knobs = self.line_knobs()
        batch, lines, width, channels = self.shape
        if self.is_parallel and (jobs.splits_finely(self.cpu) or batch * lines in (1, 3, 5)):
            vectors = ceil_div(channels, self.cpu.lanes * per_word(self.dtype))
            extents = batch, lines, ceil_div(width, knobs["pixels"][0]), vectors
            knobs["job_axes"] = jobs.axis_counts(extents, 2, self.cpu.threads)
        return knobs | self.thread_knob(self.is_parallel)

    def line_knobs(self) -> Knobs:
        _, _, width, channels = self.shape
        most = min(self.cpu.vector_registers // 2, width)
        # Tiles that divide the row come first, and of those the ones nearest to 8, or fewer
        # with few registers: enough independent sums, and room left for the strip.
        ideal = min(self.cpu.vector_registers / (1.5 + self.kernel.sliding.stride[1]), 8)
        sizes = sorted(
            range(min(3, most), most + 1),
            key=lambda size: ceil_div(width, size) * size / width + 0.02 * abs(size - ideal),
        )
        return {
            "pixels": tuple(sizes[:4]),
            "channels_first": (False, True)[: 1 + (channels > self.cpu.lanes)],
        }

    def schedule(self, nest: Nest, choice: Choice) -> None:
        n, h, w, c = nest.loops("out")
        loops, axes = [n, h, *self.tile_line(nest, w, c, choice)], choice.get("job_axes", 2)
        job = nest.parallel(*loops[:axes], enabled=self.is_parallel)
        self.schedule_tile(nest, [job, *loops[axes:]][-1])

    def tile_line(self, nest: Nest, w: LoopRV, c: LoopRV, choice: Choice) -> tuple[LoopRV, LoopRV]:
        """Returns the loops over a line's tiles, the outer one first."""
        sch, lanes = nest.sch, nest.lanes * per_word(self.dtype)
        tile, pixel = nest.split(w, choice["pixels"])
        vector, lane = nest.split(c, min(lanes, nest.extent(c)))
        outer = (vector, tile) if choice["channels_first"] else (tile, vector)
        sch.reorder(*outer, pixel, lane)
        sch.vectorize(lane)
        if not self.kernel.epilogue.costly:
            nest.unroll(pixel)
        return outer

    def schedule_tile(self, nest: Nest, tile: LoopRV) -> None:
        kh, kw = nest.accumulate("acc", tile, width=nest.lanes * per_word(self.dtype))
        narrow = self.kernel.sliding.kernel[1] <= _WIDEST_UNROLLED
        if narrow:
            nest.unroll(kw)
        (*strip, lane), _ = nest.place("padded", kh if narrow else kw)
        nest.unroll(*strip)
        nest.sch.vectorize(lane)
