"""Products, a register tile at a time.

parallel for each group, block of rows, panel of weights:
    for each tile of rows in the block:       # meanwhile the next panel is prefetched
        for k:
            acc[rows][width] += left[rows][k] * panel[k][width]     # in registers
        out[rows][width] = epilogue(acc)

With `slice`, a loop over parts of k goes outside the tiles, so that a deep panel is used a piece
at a time from the first-level cache. With `by_panel`, the loop over panels goes outside the blocks,
so that a thread's jobs share their weights.
"""

from collections.abc import Callable, Sequence
from math import gcd, log2, prod
from typing import ClassVar

import numpy as np
from tvm import te, tirx

from tunemill.arithmetic.narrow import per_word
from tunemill.backends.cpu import jobs, splits, tiles, words
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, ceil_div, unique
from tunemill.backends.cpu.passes.prefetch import prefetch_activations, prefetch_weights
from tunemill.kernels.product import Product
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Cpu

_FEW_TILES = 3
_SHALLOW = 64
_ADDRESS_CYCLES, _ADDRESS_REGISTERS = 8, 8
_FEWEST_IN_BLOCK = 64
"""With fewer rows, reading the weights once more costs more than the block's place in the cache."""

LeftReader = Callable[[tirx.Expr, tirx.Expr, Sequence[tirx.Expr]], tirx.Expr]
"""Reads the left side at a group, a row and the reduction's coordinates."""


class CpuProduct(CpuImplementation):
    KERNEL: ClassVar[type[Product]] = Product
    PRECISIONS = ("float32", "bfloat16", "int8")
    kernel: Product

    @property
    def word(self) -> int:
        """How many elements of the reduction one step takes."""
        return per_word(self.kernel.operands[0].dtype)

    @property
    def depths(self) -> list[int]:
        """The reduction's loops, in words."""
        return words.LeftSide(self.kernel.operands[0]).depths

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Groups, rows, depth in words, and columns."""
        groups, rows, _, columns = self.kernel.sizes
        return groups, rows, prod(self.depths), columns

    @property
    def run(self) -> int:
        """The length of the innermost reduction loop."""
        return self.depths[-1]

    @property
    def line(self) -> int:
        """A tile whose height divides this reads all its rows through one address."""
        return 0

    def variants(self) -> tuple[Variant, ...]:
        _, rows, _, columns = self.sizes
        widths = tiles.width_choices(rows, columns, self.cpu)
        widths = tiles.shared_widths(widths, lambda each: self.splits(each)[0].cycles, self.cpu)
        return tuple(Variant(panel=width) for width in widths)

    @property
    def is_parallel(self) -> bool:
        return jobs.is_worth_threads(self.kernel.flops / 8, self.cpu)

    @property
    def left_bytes(self) -> int:
        _, rows, depth, _ = self.sizes
        return 4 * min(rows * depth, ceil_div(self.kernel.operands[0].size, self.word))

    @property
    def _tile_cpu(self) -> Cpu:
        """Where the epilogue is much of the work, its constants need registers too."""
        if self.word == 1 or self.sizes[2] > _SHALLOW:
            return self.cpu
        return self.cpu.model_copy(update={"vector_registers": self.cpu.vector_registers * 3 // 4})

    def splits(self, width: int) -> tuple[splits.Split, ...]:
        """The ways to share it among many threads, the cheapest first."""
        _, rows, depth, columns = self.sizes
        cached = self.cpu.l2_bytes // (16 if self.left_bytes > 4 * depth * columns else 2)
        most_rows = ceil_div(rows, ceil_div(self.left_bytes, cached))
        cpu = self._tile_cpu.model_copy(update={} if self.is_parallel else {"threads": 1})
        return splits.ranked(self.sizes, width, most_rows, cpu)

    def cycles(self) -> float:
        _, rows, depth, columns = self.sizes
        return tiles.streamed_cycles(rows, depth, columns, self.variant.panel, self.cpu)

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        right = self.kernel.operands[1]
        if index != 1 or not right.constant:
            return array
        weight = array.reshape(right.shape)
        if self.word > 1:
            weight = words.pack_words(weight, right.shape[1] // prod(self.depths[:-1]))
        return tiles.pack_panels(weight, self.variant.panel)

    def direct_tensors(self) -> list[te.Tensor] | None:
        spreads = self.kernel.diagonal > 1 and self.kernel.precision != "int8"
        return self.tensors(skips_filler=True) if spreads else None

    def tensors(self, skips_filler: bool = False) -> list[te.Tensor]:
        left, read = words.LeftSide(self.kernel.operands[0]).tensor()
        return [left, *self.multiply(read, skips_filler)]

    def multiply(self, read: LeftReader, skips_filler: bool) -> list[te.Tensor]:
        """The right side, the epilogue's operands and the output."""
        groups, rows, _, columns = self.sizes
        width, depths = self.variant.panel, self.depths
        dtypes = [access.dtype for access in self.kernel.operands[:2]]
        right, panels = self._panels(width)
        ks = [te.reduce_axis((0, depth), f"k{index}") for index, depth in enumerate(depths)]
        k = sum(axis.var * prod(depths[index + 1 :]) for index, axis in enumerate(ks))

        def accumulate(g: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            left = read(g, i, [axis.var for axis in ks])
            weight = panels(g, j // width, k, j % width)
            return te.sum(words.multiply(left, weight, dtypes, skips_filler), axis=ks)

        acc = te.compute((groups, rows, columns), accumulate, "acc")
        operands = self.kernel.epilogue.placeholders()

        def finish(a: tirx.Expr, b: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            result = acc(b, a, j) if self.kernel.interleaved else acc(a, b, j)
            return self.kernel.epilogue.evaluate(operands, (a, b, j), result)

        return [right, *operands, te.compute(self.kernel.shape, finish, "out")]

    def _panels(self, width: int) -> tuple[te.Tensor, te.Tensor]:
        """The right side as it is passed, and in panels. Weights come packed already."""
        access = self.kernel.operands[1]
        groups, depth, columns = access.shape
        shape = (groups, ceil_div(columns, width), prod(self.depths), width)
        dtype = "int32" if self.word > 1 else access.dtype
        if access.constant:
            weight = te.placeholder(shape, dtype, "weight")
            return weight, weight
        right, run = access.placeholder("right"), depth // prod(self.depths[:-1])

        def gather(g: tirx.Expr, p: tirx.Expr, k: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            column = p * width + j
            start, word = (k // self.run * run, k % self.run) if run % self.word else (0, k)

            def read(step: tirx.Expr) -> tirx.Expr:
                return access.read(right, g, start + step, column)

            value = words.gather_word(read, word, run, access.dtype)
            return tirx.if_then_else(column < columns, value, tirx.const(0, dtype))

        return right, te.compute(shape, gather, "panels")

    def knobs(self) -> Knobs:
        groups, rows, depth, columns = self.sizes
        cpu, width = self.cpu, self.variant.panel
        heights = tiles.row_choices(rows, columns, width, cpu)
        if self._tile_cpu is not cpu:
            lower = tiles.row_choices(rows, columns, width, self._tile_cpu)
            lower = tuple(sorted(lower, key=lambda height: self.line % height > 0))
            heights = unique(*lower[:3], *heights[:3])
        elif self.line > 1:
            heights = self._heights_along_lines(heights)
        count = ceil_div(rows, heights[0])
        left_bytes = self.left_bytes
        cached = cpu.l2_bytes // 2  # how much of the left side should stay in a core's cache
        # Threads split whichever side is larger, so that each streams only its part of it.
        by_rows = (
            left_bytes > 4 * depth * columns or groups * ceil_div(columns, width) < cpu.threads
        )
        weights_stay = 4 * depth * columns <= 2 * cached
        wanted = ceil_div(left_bytes, cached // 8 if by_rows and weights_stay else cached)
        default = ceil_div(wanted, cpu.threads) * cpu.threads if by_rows or wanted > 1 else 1
        if not by_rows and rows < _FEWEST_IN_BLOCK * default:
            default = max(rows // (2 * _FEWEST_IN_BLOCK), 1)
        elif default > 1:
            default = self._even_blocks(default, heights[0])
        blocks = [default, 1, *(cpu.threads * 2**power for power in range(7)), rows]
        knobs: Knobs = {
            "rows": heights,
            "blocks": unique(*(number if number < count else rows for number in blocks)),
        }
        prefetches = not by_rows or not weights_stay
        if self.is_parallel and jobs.splits_finely(cpu):
            knobs, prefetches = self._for_many_threads(knobs)
            count, by_rows = self.splits(width)[0].tiles, left_bytes > 4 * depth * columns
        # With few tiles, an unrolled step would issue more prefetches than a core keeps in flight.
        streams = self.kernel.operands[1].constant and not by_rows and count <= _FEW_TILES
        unrolled = (1, 4, 8) if streams else (4, 8, 1)
        knobs["unroll"] = unique(*(gcd(steps, self.run) for steps in unrolled))
        knobs["slice"] = (0,)
        steps = max(n for n in range(1, cpu.l1_bytes // (4 * width) + 1) if self.run % n == 0)
        if steps >= 32 and depth >= 2 * steps and count > 2:
            deep = 4 * depth * width > cached // 2
            knobs["slice"] = (steps, 0) if deep else (0, steps)
        if self.kernel.interleaved and groups > 1:
            # Neighbouring groups share cache lines, and the kernels around this one split by rows.
            rows_first = left_bytes > 2 * groups * depth * columns
            knobs["rows_first"] = (rows_first, not rows_first)
        if self.kernel.operands[1].constant:
            knobs["prefetch"] = (prefetches, not prefetches)
        return knobs | self.thread_knob(self.is_parallel)

    def _even_blocks(self, wanted: int, height: int) -> int:
        """A number near this one. Blocks are whole tiles, so some leave one thread more rows.
        Those of whole lines have simpler addresses."""
        rows, threads = self.sizes[1], self.cpu.threads

        def busiest(blocks: int) -> float:
            size = height * ceil_div(ceil_div(rows, height), blocks)
            penalty = 0.02 * abs(log2(blocks / wanted)) + 0.05 * (size % max(self.line, 1) > 0)
            return jobs.busiest_piece(1, rows, size, threads) * (1 + penalty)

        return min(range(wanted, wanted // 3, -threads), key=busiest)

    def _heights_along_lines(self, heights: tuple[int, ...]) -> tuple[int, ...]:
        """A tile that may cross an image's lines computes an address for each row, and a tall one
        has too few registers for them."""
        (_, rows, depth, columns), width = self.sizes, self.variant.panel
        dividing = (n for n in range(max(heights) // 2, max(heights)) if n and self.line % n == 0)

        def cycles(height: int) -> float:
            steps = depth * tiles.tile_cycles(rows, columns, height, width, self.cpu)
            if self.line % height == 0:
                return steps
            addresses = _ADDRESS_CYCLES * rows * ceil_div(columns, width)
            return steps * (1.3 if height > _ADDRESS_REGISTERS else 1) + addresses

        return tuple(sorted(unique(*heights, *dividing), key=cycles))

    def _for_many_threads(self, knobs: Knobs) -> tuple[Knobs, bool]:
        """The knobs with the best splits' values first, and whether the default prefetches."""
        groups, rows, depth, columns = self.sizes
        ranked = self.splits(self.variant.panel)[:3]
        counts = [ceil_div(rows, split.height * split.tiles) for split in ranked]
        best, panels = ranked[0], ceil_div(columns, self.variant.panel)
        blocks = (n if split.tiles > 1 else rows for n, split in zip(counts, ranked, strict=True))
        knobs = {
            "rows": unique(*(split.height for split in ranked), *knobs["rows"]),
            "blocks": unique(*blocks, *knobs["blocks"]),
            "by_panel": unique(best.by_panel, panels > 1 and not best.by_panel),
        }
        # A block of several tiles fetches the next panel, which must be the same thread's next job.
        goes_on = not best.by_panel and groups * counts[0] * panels > self.cpu.threads
        return knobs, self.left_bytes <= 4 * depth * columns and (goes_on or best.tiles == 1)

    def schedule(self, nest: Nest, choice: Choice) -> None:
        _, rows, depth, columns = self.sizes
        width = self.variant.panel
        a, b, j = nest.loops("out")
        g, i = (b, a) if self.kernel.interleaved else (a, b)
        per_block = ceil_div(ceil_div(rows, choice["rows"]), choice["blocks"])
        block, tile, row = nest.split(i, per_block, choice["rows"])
        panel, column = nest.split(j, min(width, columns))
        shared = (g, panel, block) if choice.get("by_panel") else (g, block, panel)
        if choice.get("rows_first"):
            shared = (block, g, panel)
        nest.sch.reorder(*shared, tile, row, column)
        job = nest.parallel(*shared, enabled=self.is_parallel)
        # One wide vector interleaves the long chains of a costly epilogue.
        nest.vectorize(column, unroll=True, width=width if self.kernel.epilogue.costly else 0)
        if (
            nest.extent(tile) > 2
            and not choice["slice"]
            and jobs.leaves_cache(self.kernel.shape, self.cpu)
        ):
            prefetch_activations(nest, tile, 1 + (depth < _SHALLOW))
        if not self.kernel.epilogue.costly and not choice["slice"]:
            nest.unroll(row)
        if steps := choice["slice"]:
            (_, i, j), (*outer, k) = nest.place("acc", job)
            tile, row = nest.split(i, choice["rows"])
            part, k = nest.split(k, steps)
            nest.sch.reorder(*outer, part, tile, k, row, j)
            nest.unroll(row)
            nest.vectorize(j, unroll=True)
            nest.initialize_before(nest.block("acc"), [*outer, part][0])
            k = nest.unroll_by(k, choice["unroll"])
        else:
            *_, k = nest.accumulate("acc", tile, choice["unroll"])
        if choice.get("prefetch"):
            prefetch_weights(nest, tile, k, (steps or depth) * width)
        if not self.kernel.operands[1].constant:
            *outer, lane = nest.loops("panels")
            nest.parallel(*outer, enabled=jobs.is_worth_threads(self._gathered, self.cpu))
            nest.vectorize(lane)
        self.schedule_left(nest, choice)

    @property
    def _gathered(self) -> int:
        """The words of the right side. Few threads do not share small groups, however many."""
        groups, _, depth, columns = self.sizes
        return depth * columns * (groups if jobs.splits_finely(self.cpu) else 1)

    def schedule_left(self, nest: Nest, choice: Choice) -> None:
        words.LeftSide(self.kernel.operands[0]).schedule(nest)
