"""A product whose left side is computed a block of rows at a time, and so stays in the cache.

parallel for each block of rows, or strip of an image's lines:
    left[block][k] = the first kernel's own loop nest
    for each group, panel of weights, tile of rows:
        out[rows][width] = epilogue(left . panel)
"""

from functools import cached_property
from math import prod

import numpy as np
from tvm import te, tirx

from tunemill.arithmetic.formula import expand_with_lets
from tunemill.backends.cpu import jobs, tiles
from tunemill.backends.cpu.build import OWN_KERNEL
from tunemill.backends.cpu.expansion import CpuExpansion
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, Part, ceil_div, unique
from tunemill.backends.cpu.passes.prefetch import prefetch_activations, prefetch_weights
from tunemill.backends.cpu.rows import CpuRows
from tunemill.backends.cpu.window import CpuWindow
from tunemill.kernels.chained import Chained
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.rows import Rows
from tunemill.kernels.variant import Variant

_FIRSTS_KNOBS = ("pixels", "channels_first")


class CpuChained(CpuImplementation):
    KERNEL = Chained
    kernel: Chained

    @cached_property
    def first(self) -> CpuImplementation:
        kernel = self.kernel.first
        alone = self.target.model_copy(update={"cpu": self.cpu.model_copy(update={"threads": 1})})
        if isinstance(kernel, Expansion):
            vectors = min(self.cpu.vector_registers // 8, ceil_div(kernel.shape[3], self.cpu.lanes))
            return CpuExpansion(kernel, alone, Variant(panel=vectors * self.cpu.lanes))
        return (CpuRows if isinstance(kernel, Rows) else CpuWindow)(kernel, alone, Variant())

    @property
    def grid(self) -> tuple[int, ...]:
        """The product's rows, as the first kernel has them: `[n][h][w]` or `[row]`."""
        first = self.kernel.first
        return first.shape[:1] if isinstance(first, Rows) else first.shape[:3]

    def variants(self) -> tuple[Variant, ...]:
        widths = tiles.width_choices(self.grid[-1], self.kernel.product.sizes[3], self.cpu)
        return tuple(Variant(panel=width) for width in widths)

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        own = index - len(self.kernel.first.inputs)
        if own < 0:
            return self.first.pack(index, array)
        shape = self.kernel.product.operands[1].shape
        return array if own else tiles.pack_panels(array.reshape(shape), self.variant.panel)

    def function(self) -> tirx.PrimFunc:
        function = te.create_prim_func(self.tensors()).with_attr(OWN_KERNEL, Chained.FAMILY)
        return function.with_body(expand_with_lets(function.body))

    def tensors(self) -> list[te.Tensor]:
        product, width, grid = self.kernel.product, self.variant.panel, self.grid
        groups, _, depth, columns = product.sizes
        *inputs, left = self.first.tensors()
        weight = te.placeholder((groups, ceil_div(columns, width), depth, width), name="weight")
        operands, k = product.epilogue.placeholders(), te.reduce_axis((0, depth), "k")

        def multiply(*position: tirx.Expr) -> tirx.Expr:
            g, *row, j = position
            value = left(*row, k.var, *[0] * (len(grid) == 1))
            return te.sum(value * weight(g, j // width, k.var, j % width), k)

        def finish(*position: tirx.Expr) -> tirx.Expr:
            g, *row, j = position
            i = sum(at * prod(grid[axis + 1 :]) for axis, at in enumerate(row))
            return product.epilogue.evaluate(operands, (g, i, j), sums(*position))

        sums = te.compute((groups, *grid, columns), multiply, "sums")
        return [*inputs, weight, *operands, te.compute(sums.shape, finish, "product")]

    @property
    def is_parallel(self) -> bool:
        return jobs.is_worth_threads(self.kernel.flops / 8, self.cpu)

    def knobs(self) -> Knobs:
        columns, width = self.kernel.product.sizes[3], self.variant.panel
        heights = tiles.row_choices(self.grid[-1], columns, width, self.cpu)[:3]
        inherited = {k: values for k, values in self.first.knobs().items() if k in _FIRSTS_KNOBS}
        own = {"rows": heights, "blocks": self._block_counts(heights[0])}
        return inherited | own | self.thread_knob(self.is_parallel)

    def _block_counts(self, height: int) -> tuple[int, ...]:
        """The default is the fewest that share evenly among the threads and fit the cache."""
        images, lines = self.grid[:2] if len(self.grid) > 1 else (1, ceil_div(self.grid[0], height))
        size = 4 * self.kernel.product.operands[0].size // images
        # Smaller blocks would have an expansion compute more lines twice, or reread more weights.
        rereads = isinstance(self.kernel.first, Expansion) or self._streams_weights
        cached = self.cpu.l2_bytes // (2 if rereads else 8)
        sharers = ceil_div(self.cpu.threads, images) if self.is_parallel else 1
        rounds = ceil_div(size, cached * sharers)
        counts = (rounds, 2 * rounds, ceil_div(rounds, 2), 4 * rounds)
        return unique(*(ceil_div(lines, ceil_div(lines, sharers * each)) for each in counts))

    @property
    def _streams_weights(self) -> bool:
        return 4 * self.kernel.product.operands[1].size > self.cpu.l2_bytes // 4

    def schedule(self, nest: Nest, choice: Choice) -> None:
        product, width, height = self.kernel.product, self.variant.panel, choice["rows"]
        g, *outer, i, j = nest.loops("product")
        tile, row = nest.split(i, height)
        *images, line = outer or [tile]
        strip = ceil_div(nest.extent(line), choice["blocks"])
        block, line = nest.split(line, strip)
        inner = [line, tile] if outer else [line]
        panel, column = nest.split(j, min(width, product.sizes[3]))
        nest.sch.reorder(*images, block, g, panel, *inner, row, column)
        job = nest.parallel(*images, block, enabled=self.is_parallel)
        nest.vectorize(column, unroll=True, width=width if product.epilogue.costly else 0)
        if not product.epilogue.costly:
            nest.unroll(row)
        if jobs.leaves_cache(product.shape, self.cpu):
            prefetch_activations(nest, inner[-1], 2)
        (k,) = nest.accumulate("sums", inner[-1], unroll=4)
        if self._streams_weights:
            prefetch_weights(nest, line, k, product.sizes[2] * width)

        defaults = {name: values[0] for name, values in self.first.knobs().items()}
        inherited = {name: choice[name] for name in _FIRSTS_KNOBS if name in choice}
        self.first.schedule(Part(nest, job), defaults | inherited | {"strip": strip})
