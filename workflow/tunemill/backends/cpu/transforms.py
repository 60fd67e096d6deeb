"""The matrices of Winograd's fast convolutions along one axis, and how a kernel applies them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from tvm import tirx
from tvm.s_tir.schedule import LoopRV

from tunemill.backends.cpu.nest import Nest
from tunemill.backends.cpu.passes.prefetch import prefetch_weights

# Points near 1 and each other's reciprocals keep the rounding error small, and these are exact
# in binary, so the two run-time transforms are too.
_POINTS = {2: (0, 1), 3: (0, 1, -1), 4: (0, 1, -1, 0.5), 5: (0, 0.625, -0.625, 1.5, -1.5)}


class Transforms(NamedTuple):
    """`outputs = gather @ ((spread @ inputs) * (weigh @ taps))`."""

    spread: np.ndarray
    weigh: np.ndarray
    """If it has fewer rows than `spread`, its first one stands for those that are missing too."""
    gather: np.ndarray


@cache
def cook_toom(outputs: int, taps: int) -> Transforms:
    points = np.array(_POINTS[outputs + taps - 2], dtype=np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    spread = np.array(
        [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)]
    )
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    weigh = np.vstack([np.vander(points, taps, True) / scales[:, None], np.eye(taps)[-1]])
    gather = np.vstack([np.vander(points, outputs, True), np.eye(outputs)[-1]]).T
    return Transforms(spread, weigh, gather)


@cache
def strided(outputs: int) -> Transforms:
    """Three taps with stride 2. The middle one reads the odd inputs directly, and the outer two
    are a convolution of the even ones."""
    even, inputs, taps = cook_toom(outputs, 2), np.eye(2 * outputs + 1), np.eye(3)
    return Transforms(
        np.vstack([inputs[1::2], even.spread @ inputs[::2]]),
        np.vstack([taps[1], even.weigh @ taps[::2]]),
        np.hstack([np.eye(outputs), even.gather]),
    )


def matrix_row(matrix: np.ndarray, row: tirx.Expr, read: Callable[[int], tirx.Expr]) -> tirx.Expr:
    """One row of `matrix @ vector`. The selects fold away once the row's loop is unrolled."""
    chosen = None
    for index in reversed(range(len(matrix))):
        total = None
        # Terms without a multiplication come first, so that every other one is a single FMA.
        for column in sorted(np.flatnonzero(matrix[index]), key=lambda c: matrix[index, c] != 1):
            term = read(int(column)) * tirx.const(float(matrix[index, column]), "float32")
            total = term if total is None else term + total
        chosen = total if chosen is None else tirx.Select(tirx.EQ(row, index), total, chosen)
    return chosen


def schedule_products(nest: Nest, panel: LoopRV, height: int, prefetched: int) -> None:
    """The products between two transforms, in register tiles. `prefetched` is the number of weights
    in one of them, or 0 to fetch none ahead."""
    (*_, rows, column), _ = nest.place("mixed", panel)
    tile, row = nest.split(rows, height)
    nest.unroll(row)
    nest.vectorize(column, unroll=True)
    (step,) = nest.accumulate("acc", tile, unroll=4)
    if prefetched:
        prefetch_weights(nest, tile, step, prefetched)
