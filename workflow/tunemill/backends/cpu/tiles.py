"""Register tiles for products, and a rough cost that ranks them before anything is measured."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.nest import ceil_div
from tunemill.targets.target import Cpu

_FMA_PER_CYCLE = 2
_FMA_LATENCY = 4
_MOST_ROWS = 14
"""Each row may need an address register."""


def step_cycles(rows: ArrayLike, vectors: ArrayLike) -> np.ndarray:
    """One step of the reduction: its FMAs, plus a penalty for each load."""
    fmas = np.maximum(np.multiply(rows, vectors) / _FMA_PER_CYCLE, _FMA_LATENCY)
    return fmas + np.multiply(0.25, vectors) + np.multiply(0.15, rows)


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """How many pieces of which size."""
    pieces = [(total // size, size), (1, total % size)]
    return [(count, piece) for count, piece in pieces if count and piece]


def tile_cycles(rows: int, columns: int, tile_rows: int, width: int, cpu: Cpu) -> float:
    """The cycles of a whole `rows` x `columns` product, for each step of its reduction."""
    return sum(
        down * across * float(step_cycles(height, ceil_div(breadth, cpu.lanes)))
        for down, height in _pieces(rows, tile_rows)
        for across, breadth in _pieces(columns, width)
    )


def tallest(rows: int, columns: int, width: int, cpu: Cpu) -> int:
    """The greatest height of a tile whose accumulators fit the registers."""
    vectors = ceil_div(min(width, columns), cpu.lanes)
    return min((cpu.vector_registers - vectors - 1) // vectors, _MOST_ROWS, rows)


def row_choices(rows: int, columns: int, width: int, cpu: Cpu) -> tuple[int, ...]:
    """Tile heights, the most promising first."""
    most = tallest(rows, columns, width, cpu)
    heights = range(most, most // 2, -1)
    return tuple(sorted(heights, key=lambda h: tile_cycles(rows, columns, h, width, cpu))[:5])


def product_cycles(rows: int, columns: int, width: int, cpu: Cpu) -> float:
    """`tile_cycles` at the best height, with the idle time of threads that split the panels."""
    cycles = tile_cycles(rows, columns, row_choices(rows, columns, width, cpu)[0], width, cpu)
    if rows > columns:
        return cycles
    busiest = ceil_div(ceil_div(columns, width), cpu.threads) * width
    return cycles * min(busiest, columns) * cpu.threads / columns


def streamed_cycles(rows: int, depth: int, columns: int, width: int, cpu: Cpu) -> float:
    """A whole product, which takes at least as long as reading its weights from memory."""
    streaming = 4 * depth * columns / jobs.MEMORY_BYTES_PER_CYCLE
    return max(depth * product_cycles(rows, columns, width, cpu), streaming)


def width_choices(rows: int, columns: int, cpu: Cpu) -> tuple[int, ...]:
    """Widths of a weight panel, the most promising first."""
    most = min(4 if cpu.vector_registers >= 32 else 3, ceil_div(columns, cpu.lanes))
    widths = [vectors * cpu.lanes for vectors in range(most, min(most, 2) - 1, -1)]
    return tuple(sorted(widths, key=lambda width: product_cycles(rows, columns, width, cpu)))


def shared_widths(
    widths: tuple[int, ...], cycles: Callable[[int], float], cpu: Cpu
) -> tuple[int, ...]:
    """For many threads, by the busiest one's cycles. A panel of one vector loads a value for each
    FMA, so it is offered only where its smaller jobs make up for that."""
    if not jobs.splits_finely(cpu):
        return widths
    ranked = sorted(dict.fromkeys((*widths, cpu.lanes)), key=cycles)
    return tuple(width for width in ranked if width in widths or width in ranked[:2])


def pack_panels(weight: np.ndarray, width: int) -> np.ndarray:
    """`[group][depth][columns]` becomes `[group][columns / width][depth][width]`."""
    groups, depth, columns = weight.shape
    if columns % width:
        weight = np.pad(weight, ((0, 0), (0, 0), (0, -columns % width)))
    return np.ascontiguousarray(weight.reshape(groups, depth, -1, width).transpose(0, 2, 1, 3))
