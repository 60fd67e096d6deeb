"""Winograd's F(m, 3) for 3x3 convolutions: (m + 2)^2 products for each m x m tile of output.

parallel for each block of tiles, or each panel of weights when there is one block:
    spread[xi][nu][tile][c] = B' patch B          # before the loop when there is one block
    for each panel, (xi, nu), tile of rows:
        mixed[xi][nu][rows][width] = sum over c of spread * weight        # in registers
    for each tile: out = epilogue(A' mixed A)

With `spread_first`, a loop of its own transforms all tiles, and a job is one block and one panel.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import ClassVar, NamedTuple

import numpy as np
from tvm import te, tirx
from tvm.s_tir.schedule import LoopRV

from tunemill.backends.cpu import jobs, splits, tiles
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, ceil_div, unique
from tunemill.backends.cpu.nonfinite import unless_filler
from tunemill.backends.cpu.passes.prefetch import prefetch_activations
from tunemill.backends.cpu.transforms import Transforms, cook_toom, matrix_row, schedule_products
from tunemill.kernels.access import unravel
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.kernel import Precision
from tunemill.kernels.sliding import Pair, Reader
from tunemill.kernels.variant import Variant

_MOST_WIDENED_WEIGHTS = 1 << 18
"""Transformed and in float32, bfloat16 weights take up to eight times their space."""
_FEWEST_TILES = 20
_TRANSFORM_CYCLES = 6
"""For one vector at one of a tile's positions."""


class _Tiling(NamedTuple):
    cycles: float
    height: int
    block: int
    spread_first: bool = True
    by_panel: bool = False


class WinogradConvolution(CpuImplementation):
    KERNEL = Convolution
    PRECISIONS: ClassVar[tuple[Precision, ...]] = ("float32", "bfloat16")
    METHOD = "winograd"
    WINDOWS: ClassVar[tuple[Pair, ...]] = ((3, 3),)
    STRIDE: ClassVar[int] = 1
    SIZES: ClassVar[tuple[int, ...]] = (2, 3, 4)
    """The sides of its output tiles."""
    kernel: Convolution

    @property
    def precision(self) -> Precision:
        """In bfloat16 the transforms would multiply the error, so such operands are widened."""
        return "float32"

    def is_mine(self) -> bool:
        if not super().is_mine():
            return False
        kernel, sliding = self.kernel, self.kernel.sliding
        steps = (self.STRIDE, self.STRIDE), (1, 1)
        plain = sliding.kernel in self.WINDOWS and (sliding.stride, sliding.dilation) == steps
        weight = kernel.operands[1]
        small = kernel.precision == "bfloat16" and weight.size <= _MOST_WIDENED_WEIGHTS
        dense = kernel.sizes[0] == 1 and weight.constant and (weight.dtype == "float32" or small)
        return plain and dense and self._fills_vectors and self.columns >= self.cpu.lanes

    @property
    def _fills_vectors(self) -> bool:
        return self.kernel.channels_last and self.channels >= self.cpu.lanes

    def variants(self) -> tuple[Variant, ...]:
        return tuple(
            Variant(winograd=size, panel=width)
            for size in self.SIZES
            for width in self._widths(size)
        )

    def _widths(self, size: int) -> tuple[int, ...]:
        def with_width(width: int) -> "WinogradConvolution":
            return replace(self, variant=Variant(winograd=size, panel=width))

        widths = tiles.width_choices(with_width(0).count, self.columns, self.cpu)
        return tiles.shared_widths(widths, lambda each: with_width(each).cycles(), self.cpu)[:2]

    @property
    def transforms(self) -> Transforms:
        return cook_toom(self.variant.winograd, 3)

    @property
    def span(self) -> int:
        """The products along a tile's side."""
        return len(self.transforms.spread)

    @property
    def weight_depth(self) -> int:
        return len(self.transforms.weigh) ** 2 * self.channels

    @property
    def channels(self) -> int:
        return self.kernel.operands[0].shape[3]

    @property
    def columns(self) -> int:
        return self.kernel.sizes[3]

    @property
    def grid(self) -> list[int]:
        """The number of images, and of tiles down and across each."""
        down, across = (ceil_div(n, self.variant.winograd) for n in self.kernel.sliding.output)
        return [self.kernel.operands[0].shape[0], down, across]

    @property
    def count(self) -> int:
        return prod(self.grid)

    def cycles(self) -> float:
        if jobs.splits_finely(self.cpu):
            return self._tilings()[0].cycles
        depth, width = self.span**2 * self.channels, self.variant.panel
        products = max(
            depth * tiles.product_cycles(self.count, self.columns, width, self.cpu),
            4 * self.weight_depth * self.columns / jobs.MEMORY_BYTES_PER_CYCLE,
        )
        vectors = self.span**2 * self.count * (self.channels + self.columns) / self.cpu.lanes
        return products + _TRANSFORM_CYCLES * vectors

    def _tilings(self) -> list[_Tiling]:
        """For many threads, the cheapest first."""
        cpu, width, count, positions = self.cpu, self.variant.panel, self.count, self.span**2
        depth, launch = positions * self.channels, jobs.launch_cycles(cpu.threads)
        transform = _TRANSFORM_CYCLES * positions / cpu.lanes
        most = max(cpu.l2_bytes // 2 // (4 * positions * (self.channels + width)), 1)
        found = []
        # The transforms count as further steps of the reduction, of half a cycle for each vector.
        steps = depth + 2 * _TRANSFORM_CYCLES * positions
        spreading = launch + transform * self.channels * count / cpu.threads
        for split in splits.ranked((1, count, steps, self.columns), width, most, cpu):
            block = min(split.height * split.tiles, count)
            cycles = spreading + launch + split.cycles
            found.append(_Tiling(cycles, split.height, block, True, split.by_panel))
        weights = 4 * self.weight_depth * self.columns
        for height in range(1, tiles.tallest(count, self.columns, width, cpu) + 1):
            for block in range(height, min(count - 1, max(most, height), 16 * height) + 1, height):
                own = jobs.busiest_piece(1, count, block, cpu.threads)
                each = steps * tiles.tile_cycles(block, self.columns, height, width, cpu) / block
                streaming = jobs.streaming_cycles(weights, weights, count / own)
                cycles = max(own * each, streaming) + own * transform * self.channels
                cycles += splits.exposed_cycles(weights * ceil_div(int(own), block))
                found.append(_Tiling(launch + cycles, height, block, False, False))
        found = [x for x in found if x.block == count or not self._splits_badly(x.block)]
        whole = _Tiling(math.inf, tiles.row_choices(count, self.columns, width, cpu)[0], count)
        return sorted(found, key=lambda tiling: tiling.cycles) or [whole]

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        """`[panel][(xi, nu, c)][width]`, so that each panel streams from one stretch of memory."""
        if index != 1:
            return array
        if self.kernel.precision == "bfloat16":
            array = array.view("bfloat16").astype(np.float32)
        weigh = np.kron(self.transforms.weigh, self.transforms.weigh)
        taps = self._taps(array).reshape(weigh.shape[1], -1)
        spread = (weigh @ taps.astype(np.float64)).astype(np.float32)
        # The first element is one tap, scaled. Keep the sign of its zeros, by which
        # `direct_tensors` recognizes the filler between merged groups.
        first = taps[np.flatnonzero(weigh[0])[0]]
        spread[0] = np.where(first == 0, first, spread[0])
        return tiles.pack_panels(spread.reshape(1, -1, self.columns), self.variant.panel)[0]

    def _taps(self, array: np.ndarray) -> np.ndarray:
        """The weights in the order `[r][s][c][column]`, as they are transformed."""
        return array

    def _tap_at(self, r: tirx.Expr, s: tirx.Expr, c: tirx.Expr) -> Sequence[tirx.Expr]:
        """Where `_taps` has an element of the window."""
        return r, s, c

    def _tile_reader(self, image: te.Tensor) -> tuple[Reader, int]:
        """What reads the `[n][h][w][c]` that tiles are cut from, and how far apart they start."""
        return partial(self.kernel.read_padded, image), self.variant.winograd * self.STRIDE

    def _placeholders(self) -> tuple[te.Tensor, te.Tensor]:
        width = self.variant.panel
        packed = (ceil_div(self.columns, width), self.weight_depth, width)
        image = self.kernel.operands[0].placeholder("image")
        return image, te.placeholder(packed, "float32", "weight")

    def tensors(self) -> list[te.Tensor]:
        span, width, channels, columns = self.span, self.variant.panel, self.channels, self.columns
        image, weight = self._placeholders()
        spread = self._spread(image)
        c, side = te.reduce_axis((0, channels), "c"), len(self.transforms.weigh)

        def multiply(xi: tirx.Expr, nu: tirx.Expr, p: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            down, across = (tirx.max(x - span + side, 0) if side < span else x for x in (xi, nu))
            right = weight(j // width, (down * side + across) * channels + c.var, j % width)
            return te.sum(spread(xi, nu, p, c.var) * right, axis=c)

        shape = (span, span, self.count, columns)
        acc = te.compute(shape, multiply, "acc")
        mixed = te.compute(shape, lambda xi, nu, p, j: acc(xi, nu, p, j), "mixed")
        operands = self.kernel.epilogue.placeholders()
        return [image, weight, *operands, self._gather(mixed, operands)]

    def direct_tensors(self) -> list[te.Tensor]:
        """The direct method, with the taps recovered from some rows of the packed weights."""
        epilogue, panel = self.kernel.epilogue, self.variant.panel
        (image, weight), operands = self._placeholders(), epilogue.placeholders()
        sliding, (side, count) = self.kernel.sliding, self.transforms.weigh.shape
        rows = [*range(count - 1), side - 1]
        inverse = np.linalg.inv(self.transforms.weigh[rows]).round(12)
        (height, width), window = (
            sliding.output,
            (*sliding.kernel, self.kernel.operands[0].shape[3]),
        )

        def packed(xi: int, nu: int, c: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            depth = (rows[xi] * side + rows[nu]) * self.channels + c
            return weight(j // panel, depth, j % panel)

        def recover(r: tirx.Expr, s: tirx.Expr, c: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            return matrix_row(
                inverse, r, lambda xi: matrix_row(inverse, s, lambda nu: packed(xi, nu, c, j))
            )

        def accumulate(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            ks = [te.reduce_axis((0, size)) for size in window]
            r, s, c = (axis.var for axis in ks)
            pixel = self.kernel.read_padded(image, n, sliding.tap(0, h, r), sliding.tap(1, w, s), c)
            pixel = unless_filler(packed(0, 0, c, j), pixel) if self.kernel.diagonal > 1 else pixel
            return te.sum(pixel * taps(*self._tap_at(r, s, c), j), ks)

        def finish(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            pixel = (n * height + h) * width + w
            return epilogue.evaluate(operands, (pixel, 0, j), acc(n, h, w, j))

        taps = te.compute((count, count, self.channels, self.columns), recover, "taps")
        acc = te.compute((self.grid[0], height, width, self.columns), accumulate, "acc")
        return [image, weight, *operands, te.compute(acc.shape, finish, "out")]

    def _spread(self, image: te.Tensor) -> te.Tensor:
        matrix, (read, step) = self.transforms.spread, self._tile_reader(image)
        shape = (self.span, self.span, self.count, self.channels)

        def cut(r: tirx.Expr, s: tirx.Expr, p: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            n, y, x = unravel(p, self.grid)
            return read(n, y * step + r, x * step + s, c)

        patch = te.compute(shape, cut, "patch")
        half = te.compute(
            shape,
            lambda xi, s, p, c: matrix_row(matrix, xi, lambda r: patch(r, s, p, c)),
            "half_spread",
        )
        return te.compute(
            shape,
            lambda xi, nu, p, c: matrix_row(matrix, nu, lambda s: half(xi, s, p, c)),
            "spread",
        )

    def _gather(self, mixed: te.Tensor, operands: list[te.Tensor]) -> te.Tensor:
        size, (batch, down, across) = self.variant.winograd, self.grid
        matrix = self.transforms.gather
        (height, width), epilogue = self.kernel.sliding.output, self.kernel.epilogue
        half = te.compute(
            (size, self.span, self.count, self.columns),
            lambda y, nu, p, j: matrix_row(matrix, y, lambda xi: mixed(xi, nu, p, j)),
            "half_gather",
        )
        whole = te.compute(
            (size, size, self.count, self.columns),
            lambda y, x, p, j: matrix_row(matrix, x, lambda nu: half(y, nu, p, j)),
            "gather",
        )

        def finish(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            result = whole(h % size, w % size, (n * down + h // size) * across + w // size, j)
            return epilogue.evaluate(operands, ((n * height + h) * width + w, 0, j), result)

        return te.compute((batch, height, width, self.columns), finish, "out")

    def knobs(self) -> Knobs:
        width, cached = self.variant.panel, self.cpu.l2_bytes // 2
        heights = tiles.row_choices(self.count, self.columns, width, self.cpu)
        # A block holds whole register tiles: `compute_at` would not see where a partial one ends.
        pairs = [(h, h * n) for h in heights for n in range(1, 17) if h * n < self.count]
        pairs = [(height, block) for height, block in pairs if not self._splits_badly(block)]

        def cycles(pair: tuple[int, int]) -> float:
            """The busiest thread's time, with penalties for evictions and rereading weights."""
            height, block = pair
            rounds = ceil_div(ceil_div(self.count, block), self.cpu.threads)
            spilled = 4 * self.span**2 * block * (self.channels + width) / cached
            products = tiles.tile_cycles(block, self.columns, height, width, self.cpu)
            return rounds * products * (1 + 0.05 * spilled + 1 / block)

        blocked = sorted(pairs, key=cycles)[:6]
        whole = [(height, self.count) for height in heights[:3]]
        # Threads that share out the tiles read all weights, but nothing that another has spread.
        by_tiles = self.count > min(
            self.columns, max(self.columns / 4, _FEWEST_TILES * self.cpu.threads)
        )
        tilings = blocked + whole[:1] if by_tiles else whole + blocked[:2]
        knobs: Knobs = {"rows_and_block": tuple(tilings), "prefetch": (True, False)}
        if jobs.splits_finely(self.cpu):
            ranked = self._tilings()
            best, pairs = ranked[0], [(each.height, each.block) for each in ranked]
            knobs["rows_and_block"] = unique(*unique(*pairs)[:4], *tilings[:3])
            knobs["spread_first"] = (best.spread_first, not best.spread_first)
            knobs["by_panel"] = (best.by_panel, not best.by_panel)
        return knobs | self.thread_knob()

    def _splits_badly(self, block: int) -> bool:
        """TVM 0.27 cannot bound a block of several whole rows of tiles that crosses two images."""
        images, down, across = self.grid
        whole_rows = block > across and block % across == 0
        return images > 1 and whole_rows and down * across % block != 0

    def schedule(self, nest: Nest, choice: Choice) -> None:
        sch = nest.sch
        n, h, w, j = nest.loops("out")
        down, y = nest.split(h, self.variant.winograd)
        across, x = nest.split(w, self.variant.winograd)
        panel, column = nest.split(j, min(self.variant.panel, self.columns))
        vector, lane = nest.split(column, min(nest.lanes, self.columns))
        sch.reorder(n, down, across, panel, vector, y, x, lane)
        height, per_block = choice["rows_and_block"]
        block, tile = nest.split(nest.fuse(n, down, across), per_block)
        one_block = per_block == self.count
        spread_first = one_block or choice.get("spread_first", False)
        if spread_first and not one_block:
            shared = (panel, block) if choice["by_panel"] else (block, panel)
            sch.reorder(*shared, tile)
            panel = nest.parallel(*shared)
        else:
            sch.reorder(block, panel, tile)
            nest.parallel(panel if one_block else block)
        sch.vectorize(lane)
        nest.unroll(y, x)
        if not one_block and jobs.leaves_cache(self.kernel.shape, self.cpu):
            prefetch_activations(nest, tile, 3)
        self._transform_at(nest, vector, "gather", "half_gather")

        weights = self.channels * self.variant.panel
        schedule_products(nest, panel, height, weights if choice["prefetch"] else 0)

        xi, nu, p, c = nest.loops("spread") if spread_first else nest.place("spread", block)[0]
        vector, lane = nest.split(c, min(nest.lanes, self.channels))
        sch.reorder(p, vector, xi, nu, lane)
        if spread_first and jobs.splits_finely(self.cpu):
            vector = nest.parallel(p, vector)
        elif spread_first:
            nest.parallel(p)
        nest.unroll(xi, nu)
        sch.vectorize(lane)
        self._transform_at(nest, vector, "half_spread", "patch")
        for name in ("spread", "mixed"):
            # An odd number of cache lines between positions keeps them in different cache sets.
            sch.storage_align(nest.block(name), 0, axis=1, factor=32, offset=16)

    @staticmethod
    def _transform_at(nest: Nest, loop: LoopRV, *stages: str) -> None:
        for stage in stages:
            (*unrolled, lane), _ = nest.place(stage, loop)
            nest.unroll(*unrolled)
            nest.sch.vectorize(lane)
