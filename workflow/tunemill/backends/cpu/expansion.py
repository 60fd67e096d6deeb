"""A 1x1 convolution and the depthwise one after it, with the tensor between them in cache.

    parallel for each strip of output lines and panel of channels:
        expanded[the lines it reads][w][panel] = expansion(left . weight)     # in register tiles
        for each line of the strip: the window's loop nest, over `expanded`

Neighbouring strips both compute the lines between them. Unless `fused`, a loop of its own expands
the whole image first, and no line is computed twice.
"""

from functools import partial
from math import prod

import numpy as np
from tvm import te, tirx

from tunemill.backends.cpu import jobs, tiles, words
from tunemill.backends.cpu.implementation import Choice, Knobs
from tunemill.backends.cpu.nest import Nest, Part, ceil_div, unique
from tunemill.backends.cpu.passes.prefetch import prefetch_activations, prefetch_weights
from tunemill.backends.cpu.window import CpuWindow
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.variant import Variant

_EPILOGUE_CYCLES = 3
"""For one vector."""


class CpuExpansion(CpuWindow):
    KERNEL = Expansion
    PRECISIONS = ("float32", "bfloat16", "int8")
    kernel: Expansion

    @property
    def left(self) -> words.LeftSide:
        return words.LeftSide(self.kernel.operands[0])

    def variants(self) -> tuple[Variant, ...]:
        widths = tiles.width_choices(self.kernel.image[1], self.kernel.shape[3], self.cpu)
        if self.cpu.vector_registers < 32:  # three vectors leave none for the epilogue's constants
            widths = tuple(sorted(widths))
        widths = tiles.shared_widths(widths, lambda width: self._strips(width)[0][0], self.cpu)
        return tuple(Variant(panel=width) for width in widths)

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        if index != 1:
            return array
        weight = array.reshape(self.kernel.operands[1].shape)
        if self.kernel.precision != "float32":
            weight = words.pack_words(weight, weight.shape[1])
        return tiles.pack_panels(weight, self.variant.panel)

    def tensors(self) -> list[te.Tensor]:
        (batch, _, _, channels), (height, breadth) = self.kernel.shape, self.kernel.image
        pixels, right, window = self.kernel.operands
        width, (depth,) = self.variant.panel, self.left.depths
        (left, read), taps = self.left.tensor(), window.placeholder("taps")
        dtype = "float32" if self.kernel.precision == "float32" else "int32"
        weight = te.placeholder((1, ceil_div(channels, width), depth, width), dtype, "weight")
        operands = self.kernel.expansion.placeholders("expansion")
        k = te.reduce_axis((0, depth), "k")

        def multiply(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            value = read(0, (n * height + h) * breadth + w, [k.var])
            factor = weight(0, c // width, k.var, c % width)
            return te.sum(words.multiply(value, factor, (pixels.dtype, right.dtype)), k)

        def activate(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            position = (0, (n * height + h) * breadth + w, c)
            return self.kernel.expansion.evaluate(operands, position, dot(n, h, w, c))

        dot = te.compute((batch, *self.kernel.image, channels), multiply, "dot")
        expanded = te.compute(dot.shape, activate, "expanded")
        rest = self.slide(expanded, self.kernel.image, partial(window.read, taps))
        return [left, weight, taps, *operands, *rest]

    def knobs(self) -> Knobs:
        (batch, lines, _, channels), (height, breadth) = self.kernel.shape, self.kernel.image
        sliding, width = self.kernel.sliding, self.variant.panel
        panels = batch * ceil_div(channels, width)

        def cost(strip: int) -> float:
            """The lines that the busiest thread expands, with a penalty for filling the cache."""
            read = sliding.tap(0, strip - 1, sliding.kernel[0] - 1) + 1
            rounds = ceil_div(panels * ceil_div(lines, strip), self.cpu.threads)
            evicted = 4 * read * breadth * width / (self.cpu.l2_bytes // 4)
            return rounds * min(read, height) * (1 + 0.1 * evicted)

        strips = sorted(unique(*(ceil_div(lines, count) for count in range(1, 33))), key=cost)
        if jobs.splits_finely(self.cpu):
            strips = [strip for _, strip in self._strips(width)]
        return {
            **self.line_knobs(),
            "rows": tiles.row_choices(breadth, channels, width, self.cpu)[:3],
            "strip": tuple(strips[:4]),
            # TVM 0.27 schedules no reduction with gaps, as it would have if lines are skipped.
            "fused": (False,) if sliding.skips_lines else (True, False),
            **self.thread_knob(self.is_parallel),
        }

    @property
    def is_parallel(self) -> bool:
        return jobs.is_worth_threads(self.kernel.flops / 8, self.cpu)

    def _strips(self, width: int) -> list[tuple[float, int]]:
        """For many threads: the busiest one's cycles and a strip's lines, the cheapest first."""
        (batch, lines, pixels, channels), (height, breadth) = self.kernel.shape, self.kernel.image
        sliding, cpu, (depth,) = self.kernel.sliding, self.cpu, self.left.depths
        tile = tiles.row_choices(breadth, channels, width, cpu)[0]
        vectors = ceil_div(jobs.pieces(channels, width), cpu.lanes)
        steps = tiles.step_cycles(jobs.pieces(breadth, tile)[:, None], vectors).sum(axis=0)
        expanding = depth * steps + _EPILOGUE_CYCLES * breadth * vectors
        sliding_over = (prod(sliding.kernel) / 2 + _EPILOGUE_CYCLES) * pixels * vectors
        found = []
        for strip in unique(*(ceil_div(lines, count) for count in range(1, lines + 1))):
            first, own = np.arange(0, lines, strip), jobs.pieces(lines, strip)
            top = sliding.tap(0, first, 0) - sliding.before[0]
            end = sliding.tap(0, first + own - 1, sliding.kernel[0] - 1) + 1 - sliding.before[0]
            read = np.clip(end, 0, height) - np.clip(top, 0, height)
            work = np.outer(read, expanding) + np.outer(own, sliding_over)
            evicted = 4 * read.max() * breadth * width / (cpu.l2_bytes // 4)
            cycles = jobs.busiest(np.tile(work, (batch, 1)), cpu.threads)
            found.append((cycles * (1 + 0.1 * evicted), strip))
        return sorted(found)

    def schedule(self, nest: Nest, choice: Choice) -> None:
        width = self.variant.panel
        n, h, w, c = nest.loops("out")
        strip, line = nest.split(h, choice["strip"])
        panel, column = nest.split(c, min(width, self.kernel.shape[3]))
        nest.sch.reorder(strip, panel, line, w, column)
        job = nest.parallel(n, strip, panel, enabled=self.is_parallel)
        loops = self.tile_line(nest, w, column, choice)
        if jobs.leaves_cache(self.shape, self.cpu) and not isinstance(nest, Part):
            prefetch_activations(nest, loops[choice["channels_first"]], 2)
        self.schedule_tile(nest, loops[-1])

        if choice["fused"]:
            (_, line, w, column), _ = nest.place("expanded", job)
        else:
            n, line, w, c = nest.loops("expanded")
            panel, column = nest.split(c, min(width, self.kernel.shape[3]))
            nest.sch.reorder(panel, line, w, column)
            nest.parallel(n, panel, enabled=self.is_parallel)
        tile, row = nest.split(w, min(choice["rows"], nest.extent(w)))
        if not self.kernel.expansion.costly:
            nest.unroll(row)
        nest.vectorize(column, unroll=True, width=width if self.kernel.expansion.costly else 0)
        (k,) = nest.accumulate("dot", tile, unroll=4)
        prefetch_weights(nest, line, k, self.left.depths[0] * width)
        self.left.schedule(nest)
