"""Strassen's method, once: seven products of half the rows, depth and columns in place of eight.

It adds each row to its neighbour, each panel of columns to the next, and the two halves of the
depth. That loses no digits only while they are about as large. So the weights' rows and columns are
brought to one size when they are packed, and each row of the left side when it is read. All factors
are powers of two, which round nothing.

    parallel for each block of rows:
        size[row], spread[7][pair of rows][k / 2]       # first, if threads share a block's panels
        for each pair of panels:
            for each of the seven, tile of pairs:
                mixed[7][pairs][width] = spread . weight        # in registers
            for each pair of rows: out = epilogue(sums of mixed * the row's and the column's size)
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import te, tirx
from tvm.s_tir.schedule import LoopRV

from tunemill.arithmetic.formula import Capture, cast
from tunemill.backends.cpu import jobs, tiles
from tunemill.backends.cpu.implementation import Choice, CpuImplementation, Knobs
from tunemill.backends.cpu.nest import Nest, ceil_div
from tunemill.backends.cpu.passes.prefetch import prefetch_activations
from tunemill.backends.cpu.transforms import matrix_row, schedule_products
from tunemill.kernels.product import Product
from tunemill.kernels.variant import Variant

# A matrix's quarters are numbered along its rows. Each of the seven products multiplies a sum of
# the left side's quarters by one of the right side's, and each quarter of the result sums some.
_LEFT = np.array(
    [[1, 0, 1, 0, 1, -1, 0], [0, 0, 0, 0, 1, 0, 1], [0, 1, 0, 0, 0, 1, 0], [1, 1, 0, 1, 0, 0, -1]]
).T
_RIGHT = np.array(
    [[1, 1, 0, -1, 0, 1, 0], [0, 0, 1, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0, 1], [1, 0, -1, 0, 1, 0, 1]]
).T
_RESULT = np.array(
    [[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]]
)
_QUARTERS = np.array(
    [[0, 1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0]]
)
"""The weights' quarters, as sums of the seven that are packed."""

_FEWEST_ROWS, _SHORTEST = 48, 256
"""With fewer rows, the larger weights cost more than is saved. With less depth or fewer columns,
the sums do."""
_PARTIALS = 16
_EXPONENT = 0x7F800000
_SMALL, _MOST_SMALL = 2.0**-9, 1 / 16
"""Of a balanced weight, and the share of a row or a column that may lie below it."""
_ZERO, _MOST_ZEROS = 2.0**-20, 2.0**-14
"""The same for the whole matrix. Dense weights have about a fiftieth as many, by chance."""
_WIDEST_RANGE = 2.0**40


class _Balanced(NamedTuple):
    matrix: np.ndarray
    """`[group][k][column]`. Times `rows` and `columns`, it is the weights."""
    rows: np.ndarray
    columns: np.ndarray


def _balanced(weight: np.ndarray) -> _Balanced:
    def size(matrix: np.ndarray, kept: str) -> np.ndarray:
        """A power of two, at most the root mean square. Zero only for zeros."""
        sums = np.einsum(f"gkj,gkj->{kept}", matrix, matrix, dtype=np.float64)
        with np.errstate(divide="ignore"):
            return np.exp2(np.floor(np.log2(sums * sums.size / matrix.size) / 2)).astype(np.float32)

    def divided(matrix: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return matrix / np.where(sizes, sizes, 1)

    rows = size(divided(weight, size(weight, "gj")[:, None]), "k")
    matrix = divided(weight, rows[:, None])
    columns = size(matrix, "gj")
    return _Balanced(divided(matrix, columns[:, None]), rows, columns)


class StrassenProduct(CpuImplementation):
    KERNEL = Product
    METHOD = "strassen"
    kernel: Product

    def is_mine(self) -> bool:
        if not super().is_mine():
            return False
        kernel, (left, right) = self.kernel, self.kernel.operands[:2]
        groups, rows, depth, columns = kernel.sizes
        is_large = rows >= _FEWEST_ROWS and min(depth, groups * columns) >= _SHORTEST
        if not is_large or depth % (2 * _PARTIALS):
            return False
        (run, stride), is_shared = left.axes[2][-1], not any(step for _, step in left.axes[0])
        is_float32 = right.dtype == left.dtype == "float32"
        is_dense = right.constant and is_float32 and kernel.diagonal == 1
        in_vectors = stride == 1 and run % _PARTIALS == 0 and bool(self._widths)
        return is_dense and is_shared and in_vectors and not kernel.interleaved

    @property
    def pairs(self) -> int:
        return ceil_div(self.kernel.sizes[1], 2)

    @property
    def _widths(self) -> list[int]:
        columns = self.kernel.sizes[3]
        widths = tiles.width_choices(self.pairs, columns // 2, self.cpu)
        return [width for width in widths if columns % (2 * width) == 0]

    def variants(self) -> tuple[Variant, ...]:
        widths = sorted(self._widths, key=lambda width: min(self._tilings(width).values()))
        return tuple(Variant(strassen=1, panel=width) for width in widths[:2])

    def cycles(self) -> float:
        _, _, depth, columns = self.kernel.sizes
        halves = self.pairs, depth // 2, columns // 2
        return 7 * tiles.streamed_cycles(*halves, self.variant.panel, self.cpu)

    def _tilings(self, width: int) -> dict[tuple[int, int], float]:
        """By the pairs in a tile and in a block: a cost of the busiest thread."""
        (groups, _, depth, columns), cpu, costs = self.kernel.sizes, self.cpu, {}
        panels = groups * columns // (2 * width)
        for height in tiles.row_choices(self.pairs, columns // 2, width, cpu)[:3]:
            count = ceil_div(self.pairs, height)
            for blocks in (1, *(cpu.threads * 2**power for power in range(8))):
                block = height * ceil_div(count, blocks)
                sizes = jobs.pieces(self.pairs, block).tolist()
                each = np.array([tiles.tile_cycles(n, width, height, width, cpu) for n in sizes])
                if len(sizes) < cpu.threads:  # they read what other cores have spread
                    cycles = 1.04 * jobs.busiest(each.repeat(panels), cpu.threads)
                else:
                    cycles = panels * jobs.busiest(each, cpu.threads)
                spilled = min(14 * depth * block / cpu.l2_bytes, 2)
                costs[height, block] = cycles * (1 + 0.02 * spilled + 1 / block)
        return costs

    def suits(self, weight: np.ndarray) -> bool:
        """An output's error follows its whole row. Weights with zeros, as a filter bank or a mask
        has, may leave a row's large elements out of an output, which would lose its digits."""
        if not 1 / _WIDEST_RANGE < np.abs(weight).max() < _WIDEST_RANGE:
            return False
        matrix, rows, columns = _balanced(weight.reshape(self.kernel.operands[1].shape))
        sizes = np.concatenate([rows, columns.reshape(-1)])
        used = np.abs(matrix.swapaxes(0, 1).reshape(len(rows), -1)[rows > 0])
        used = used.compress(columns.reshape(-1) > 0, axis=1)
        small = max((used < _SMALL).mean(axis).max() for axis in range(2))
        is_dense = small <= _MOST_SMALL and np.mean(used < _ZERO) <= _MOST_ZEROS
        return bool(is_dense and sizes[sizes > 0].min() > 1 / _WIDEST_RANGE)

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        """`[group][pair of panels][7][k / 2][width]`, each column's size, and each row's."""
        if index != 1:
            return array
        matrix, rows, columns = _balanced(array.reshape(self.kernel.operands[1].shape))
        (groups, depth, _), width = matrix.shape, self.variant.panel
        quarters = matrix.reshape(groups, 2, depth // 2, -1, 2, width).transpose(0, 3, 1, 4, 2, 5)
        sums = _RIGHT.astype(np.float32) @ quarters.reshape(-1, 4, depth // 2 * width)
        return np.concatenate([sums.reshape(-1), columns.reshape(-1), rows])

    def _arguments(self) -> tuple[list[te.Tensor], list[Callable[..., tirx.Expr]]]:
        """The inputs, and what reads each of the weight's three parts."""
        (groups, _, depth, columns), width = self.kernel.sizes, self.variant.panel
        start, half = 7 * groups * depth * columns // 4, depth // 2
        weight = te.placeholder((start + groups * columns + depth,), name="weight")

        def packed(g: tirx.Expr, m: tirx.Expr, k: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            panel = g * (columns // (2 * width)) + j // width
            return weight(((panel * 7 + m) * half + k) * width + j % width)

        left = self.kernel.operands[0].placeholder("left")
        return [left, weight, *self.kernel.epilogue.placeholders()], [
            packed,
            lambda g, j: weight(start + g * columns + j),
            lambda k: weight(start + groups * columns + k),
        ]

    def _halved(self, j: tirx.Expr) -> tuple[tirx.Expr, tirx.Expr]:
        """Which panel of its pair a column lies in, and its place in the seven products."""
        width = self.variant.panel
        return j // width % 2, j // (2 * width) * width + j % width

    def tensors(self) -> list[te.Tensor]:
        kernel, (groups, rows, depth, columns) = self.kernel, self.kernel.sizes
        (left, weight, *operands), (packed, column_size, factor) = self._arguments()

        def read(p: tirx.Expr, row: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
            i = tirx.min(2 * p + row, rows - 1) if rows % 2 else 2 * p + row
            return Capture().hide(tirx.Mul(kernel.operands[0].read(left, 0, i, k), factor(k)))

        size = self._row_sizes(read)

        def inverse_of(p: tirx.Expr, row: tirx.Expr) -> tirx.Expr:
            zero, one = (tirx.const(each, "float32") for each in (0, 1))
            return Capture().hide(
                tirx.Select(tirx.EQ(size(p, row), zero), zero, one / size(p, row))
            )

        def spread_of(m: tirx.Expr, p: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
            return matrix_row(_LEFT, m, lambda q: scaled(p, q // 2, q % 2, k))

        def multiply(g: tirx.Expr, m: tirx.Expr, p: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            return te.sum(spread(m, p, k.var) * packed(g, m, k.var, j), k)

        def gather_of(g: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            (side, place), p = self._halved(j), i // 2
            value = matrix_row(_RESULT, i % 2 * 2 + side, lambda m: mixed(g, m, p, place))
            return value * column_size(g, j) * size(p, i % 2)

        def finish(*position: tirx.Expr) -> tirx.Expr:
            return kernel.epilogue.evaluate(operands, position, gather(*position))

        half, k = depth // 2, te.reduce_axis((0, depth // 2), "k")
        inverse = te.compute(size.shape, inverse_of, "inverse")
        scaled = te.compute(
            (self.pairs, 2, 2, half),
            lambda p, row, side, k: read(p, row, side * half + k) * inverse(p, row),
            "scaled",
        )
        spread = te.compute((7, self.pairs, half), spread_of, "spread")
        acc = te.compute((groups, 7, self.pairs, columns // 2), multiply, "acc")
        mixed = te.compute(acc.shape, lambda g, m, p, j: acc(g, m, p, j), "mixed")
        gather = te.compute(kernel.shape, gather_of, "gather")
        return [left, weight, *operands, te.compute(kernel.shape, finish, "out")]

    def _row_sizes(self, read: Callable[..., tirx.Expr]) -> te.Tensor:
        """`[pair][2]`, as those of the weights. Squares in float64 cannot overflow or vanish."""
        depth = self.kernel.sizes[2]
        chunk = te.reduce_axis((0, depth // _PARTIALS), "chunk")

        def add_squares(p: tirx.Expr, row: tirx.Expr, lane: tirx.Expr) -> tirx.Expr:
            wide = cast("float64", read(p, row, chunk.var * _PARTIALS + lane))
            return te.sum(wide * wide, chunk)

        def size_of(p: tirx.Expr, row: tirx.Expr) -> tirx.Expr:
            total = functools.reduce(operator.add, (four(p, row, lane) for lane in range(4)))
            root = tirx.sqrt(total * tirx.const(1 / depth, "float64")).astype("float32")
            bits = tirx.reinterpret("int32", root) & _EXPONENT
            return Capture().hide(tirx.reinterpret("float32", bits))

        def narrow(p: tirx.Expr, row: tirx.Expr, lane: tirx.Expr) -> tirx.Expr:
            parts = (squares(p, row, start + lane) for start in range(0, _PARTIALS, 4))
            return functools.reduce(operator.add, parts)

        squares = te.compute((self.pairs, 2, _PARTIALS), add_squares, "squares")
        four = te.compute((self.pairs, 2, 4), narrow, "four")
        return te.compute((self.pairs, 2), size_of, "size")

    def direct_tensors(self) -> list[te.Tensor]:
        """The direct method, with the weights recovered from the packed ones."""
        kernel, half = self.kernel, self.kernel.sizes[2] // 2
        (left, weight, *operands), (packed, column_size, factor) = self._arguments()
        k = te.reduce_axis((0, 2 * half), "k")

        def recover(g: tirx.Expr, k: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            side, place = self._halved(j)
            value = matrix_row(
                _QUARTERS, k // half * 2 + side, lambda m: packed(g, m, k % half, place)
            )
            return value * factor(k) * column_size(g, j)

        def multiply(g: tirx.Expr, i: tirx.Expr, j: tirx.Expr) -> tirx.Expr:
            return te.sum(kernel.operands[0].read(left, 0, i, k.var) * right(g, k.var, j), k)

        def finish(*position: tirx.Expr) -> tirx.Expr:
            return kernel.epilogue.evaluate(operands, position, acc(*position))

        right = te.compute(kernel.operands[1].shape, recover, "right")
        acc = te.compute(kernel.shape, multiply, "acc")
        return [left, weight, *operands, te.compute(kernel.shape, finish, "out")]

    def knobs(self) -> Knobs:
        (groups, _, depth, columns), cpu = self.kernel.sizes, self.cpu
        tilings = self._tilings(self.variant.panel)
        weights_stay = 7 * groups * depth * columns <= cpu.l2_bytes // 2
        return {
            "rows_and_block": tuple(sorted(tilings, key=tilings.__getitem__)[:6]),
            "prefetch": (not weights_stay, weights_stay),
        } | self.thread_knob()

    def schedule(self, nest: Nest, choice: Choice) -> None:
        sch, width, (height, pairs) = nest.sch, self.variant.panel, choice["rows_and_block"]
        g, i, j = nest.loops("out")
        block, pair, row = nest.split(i, pairs, 2)
        panel, column = nest.split(j, 2 * width)
        sch.reorder(block, g, panel, pair, row, column)
        spreads_first = nest.extent(block) < nest.threads
        if spreads_first:
            panel = nest.parallel(block, g, panel)
        else:
            nest.parallel(block)
        is_costly = self.kernel.epilogue.costly
        nest.vectorize(column, unroll=True, width=2 * width if is_costly else 0)
        if not is_costly:
            nest.unroll(row)
        if jobs.leaves_cache(self.kernel.shape, self.cpu):
            prefetch_activations(nest, pair, 4)
        (_, row, column), _ = nest.place("gather", pair)
        side, column = nest.split(column, width)
        nest.unroll(row, side)
        nest.vectorize(column, unroll=True)

        weights = self.kernel.sizes[2] // 2 * width
        schedule_products(nest, panel, height, weights if choice["prefetch"] else 0)
        self._schedule_left(nest, None if spreads_first else block)

    def _schedule_left(self, nest: Nest, block: LoopRV | None) -> None:
        def loops(name: str) -> list[LoopRV]:
            return nest.loops(name) if block is None else nest.place(name, block)[0]

        m, p, k = loops("spread")
        vector, lane = nest.split(k, nest.lanes)
        nest.sch.reorder(p, vector, m, lane)
        nest.parallel(p, enabled=block is None)
        nest.unroll(m)
        nest.sch.vectorize(lane)
        (*unrolled, lane), _ = nest.place("scaled", vector)
        nest.unroll(*unrolled)
        nest.sch.vectorize(lane)
        nest.place("inverse", p)
        # An odd number of cache lines between the seven keeps them in different cache sets.
        nest.sch.storage_align(nest.block("spread"), 0, axis=0, factor=32, offset=16)

        p, _ = loops("size")
        nest.parallel(p, enabled=block is None)
        nest.sch.vectorize(nest.place("four", p)[0][-1])
        nest.accumulate("squares", p)
