"""Dense and batched products, and the unpadded convolutions that strides alone turn into one.

parallel for each group, block of rows, panel of weights:
    for each tile of rows in the block:       # meanwhile the next panel is prefetched
        for k:
            acc[rows][width] += left[rows][k] * panel[k][width]     # in registers
        out[rows][width] = epilogue(acc)

With `slice`, a loop over parts of k goes outside the tiles, so that a deep panel is used a piece
at a time from the first-level cache.
"""

from collections.abc import Callable, Sequence
from math import gcd, prod

import numpy as np
from tvm import te, tirx

from tunemill.backends.cpu import tiles
from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest
from tunemill.backends.cpu.nonfinite import unless_filler
from tunemill.backends.cpu.passes.prefetch import prefetch_weights
from tunemill.kernels.kernel import Choice, FusedKernel, Knobs, ceil_div, dimensions, unique
from tunemill.targets.target import Cpu

_CACHED_BYTES = 512 * 1024
"""How much of the left side a default schedule expects to stay in a core's own cache."""
_SLICE_BYTES = 32 * 1024
_FEW_TILES = 3

LeftReader = Callable[[tirx.Expr, tirx.Expr, Sequence[tirx.Expr]], tirx.Expr]
"""Reads the left side at a group, a row and the reduction's coordinates."""


def panel_width(variant: str) -> int:
    return int(variant.rpartition("panel")[2])


class Product(FusedKernel):
    """The operands are `left[group][row][k]` and `right[group][k][column]`."""

    FAMILY = "product"

    interleaved: bool = False
    """The output is `[row][group][column]`, as of a convolution, not `[group][row][column]`."""
    diagonal: int = 1
    """The right side is zero but for this many blocks on its diagonal."""

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Groups, rows, depth and columns."""
        groups, depth, columns = self.operands[1].shape
        return groups, prod(self.shape) // (groups * columns), depth, columns

    @property
    def run(self) -> int:
        """The length of the innermost reduction loop."""
        modes = self.operands[0].axes[2]
        return modes[-1][0] if modes else 1

    @property
    def title(self) -> str:
        groups, *rest = self.sizes
        return f"product_{dimensions(*[groups] * (groups > 1), *rest)}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        return 2 * prod(self.sizes) // self.diagonal

    def variants(self, cpu: Cpu) -> tuple[str, ...]:
        _, rows, _, columns = self.sizes
        return tuple(f"panel{width}" for width in tiles.width_choices(rows, columns, cpu))

    def pack(self, variant: str, index: int, array: np.ndarray) -> np.ndarray:
        right = self.operands[1]
        if index != 1 or not right.constant:
            return array
        return tiles.pack_panels(array.reshape(right.shape), panel_width(variant))

    def direct_tensors(self, variant: str) -> list[te.Tensor] | None:
        return self.tensors(variant, skips_filler=True) if self.diagonal > 1 else None

    def tensors(self, variant: str, skips_filler: bool = False) -> list[te.Tensor]:
        access = self.operands[0]
        left = access.placeholder("left")
        modes = access.axes[2] or ((1, 0),)

        def read(group: tirx.Expr, row: tirx.Expr, ks: Sequence[tirx.Expr]) -> tirx.Expr:
            steps = (k * stride for k, (_, stride) in zip(ks, modes, strict=True))
            return left(sum(steps, access.index(group, row)))

        depths = [size for size, _ in modes]
        return [left, *self.multiply(read, depths, panel_width(variant), skips_filler)]

    def multiply(
        self, read: LeftReader, depths: list[int], width: int, skips_filler: bool
    ) -> list[te.Tensor]:
        """The right side, the epilogue's operands and the output."""
        groups, rows, _, columns = self.sizes
        right, panels = self._panels(width)
        ks = [te.reduce_axis((0, depth), f"k{index}") for index, depth in enumerate(depths)]
        k = sum(axis.var * prod(depths[index + 1 :]) for index, axis in enumerate(ks))

        def accumulate(g: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            left = read(g, i, [axis.var for axis in ks])
            weight = panels(g, j // width, k, j % width)
            return te.sum((unless_filler(weight, left) if skips_filler else left) * weight, axis=ks)

        acc = te.compute((groups, rows, columns), accumulate, "acc")
        operands = self.epilogue.placeholders()

        def finish(a: tirx.Expr, b: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            result = acc(b, a, j) if self.interleaved else acc(a, b, j)
            return self.epilogue.evaluate(operands, (a, b, j), result)

        return [right, *operands, te.compute(self.shape, finish, "out")]

    def _panels(self, width: int) -> tuple[te.Tensor, te.Tensor]:
        """The right side as it is passed, and in panels. Weights come packed already."""
        access = self.operands[1]
        groups, depth, columns = access.shape
        shape = (groups, ceil_div(columns, width), depth, width)
        if access.constant:
            weight = te.placeholder(shape, "float32", "weight")
            return weight, weight
        right = access.placeholder("right")

        def gather(g: tirx.Expr, p: tirx.Expr, k: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            column = p * width + j
            return tirx.if_then_else(column < columns, access.read(right, g, k, column), 0.0)

        return right, te.compute(shape, gather, "panels")

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        groups, rows, depth, columns = self.sizes
        width = panel_width(variant)
        heights = tiles.row_choices(rows, columns, width, cpu)
        count = ceil_div(rows, heights[0])
        left_bytes = 4 * min(rows * depth, self.operands[0].size)
        # Threads split whichever side is larger, so that each streams only its part of it.
        by_rows = (
            left_bytes > 4 * depth * columns or groups * ceil_div(columns, width) < cpu.threads
        )
        wanted = ceil_div(left_bytes, _CACHED_BYTES // 8 if by_rows else _CACHED_BYTES)
        default = ceil_div(wanted, cpu.threads) * cpu.threads if by_rows or wanted > 1 else 1
        blocks = [default, 1, *(cpu.threads * 2**power for power in range(7)), rows]
        knobs: Knobs = {
            "rows": heights,
            "blocks": unique(*(number if number < count else rows for number in blocks)),
        }
        # With few tiles, an unrolled step would prefetch more lines at once than a core can await.
        streams = self.operands[1].constant and not by_rows and count <= _FEW_TILES
        unrolled = (1, 4, 8) if streams else (4, 8, 1)
        knobs["unroll"] = unique(*(gcd(steps, self.run) for steps in unrolled))
        knobs["slice"] = (0,)
        steps = max(n for n in range(1, _SLICE_BYTES // (4 * width) + 1) if self.run % n == 0)
        if steps >= 32 and depth >= 2 * steps and count > 2:
            deep = 4 * depth * width > _CACHED_BYTES // 2
            knobs["slice"] = (steps, 0) if deep else (0, steps)
        if self.operands[1].constant:
            knobs["prefetch"] = (False, True) if by_rows else (True, False)
        return knobs

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        _, rows, depth, columns = self.sizes
        width = panel_width(variant)
        a, b, j = nest.loops("out")
        g, i = (b, a) if self.interleaved else (a, b)
        per_block = ceil_div(ceil_div(rows, choice["rows"]), choice["blocks"])
        block, tile, row = nest.split(i, per_block, choice["rows"])
        panel, column = nest.split(j, min(width, columns))
        nest.sch.reorder(g, block, panel, tile, row, column)
        job = nest.parallel(g, block, panel, enabled=self.flops > 8 * PARALLEL_WORK)
        nest.vectorize(column, unroll=True)
        if not self.epilogue.costly and not choice["slice"]:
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
        if not self.operands[1].constant:
            *outer, lane = nest.loops("panels")
            nest.parallel(*outer, enabled=depth * columns > PARALLEL_WORK)
            nest.vectorize(lane)
