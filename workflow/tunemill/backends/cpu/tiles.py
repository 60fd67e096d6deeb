"""Register tiles for products, and a rough cost that ranks them before anything is measured."""

import numpy as np

from tunemill.backends.cpu.nest import ceil_div
from tunemill.targets.target import Cpu

_FMA_PER_CYCLE = 2
_FMA_LATENCY = 4
_MOST_ROWS = 14
"""Each row may need an address register."""
_MEMORY_BYTES_PER_CYCLE = 4
"""What one core streams from beyond its own caches."""


def _step_cycles(rows: int, vectors: int) -> float:
    """One step of the reduction: its FMAs, plus a penalty for each load."""
    return max(rows * vectors / _FMA_PER_CYCLE, _FMA_LATENCY) + 0.25 * vectors + 0.15 * rows


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """How many pieces of which size."""
    pieces = [(total // size, size), (1, total % size)]
    return [(count, piece) for count, piece in pieces if count and piece]


def tile_cycles(rows: int, columns: int, tile_rows: int, width: int, cpu: Cpu) -> float:
    """The cycles of a whole `rows` x `columns` product, for each step of its reduction."""
    return sum(
        down * across * _step_cycles(height, ceil_div(breadth, cpu.lanes))
        for down, height in _pieces(rows, tile_rows)
        for across, breadth in _pieces(columns, width)
    )


def row_choices(rows: int, columns: int, width: int, cpu: Cpu) -> tuple[int, ...]:
    """Tile heights whose accumulators fit the registers, the most promising first."""
    vectors = ceil_div(min(width, columns), cpu.lanes)
    most = min((cpu.vector_registers - vectors - 1) // vectors, _MOST_ROWS, rows)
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
    streaming = 4 * depth * columns / _MEMORY_BYTES_PER_CYCLE
    return max(depth * product_cycles(rows, columns, width, cpu), streaming)


def width_choices(rows: int, columns: int, cpu: Cpu) -> tuple[int, ...]:
    """Widths of a weight panel, the most promising first."""
    most = min(4 if cpu.vector_registers >= 32 else 3, ceil_div(columns, cpu.lanes))
    widths = [vectors * cpu.lanes for vectors in range(most, min(most, 2) - 1, -1)]
    return tuple(sorted(widths, key=lambda width: product_cycles(rows, columns, width, cpu)))


def pack_panels(weight: np.ndarray, width: int) -> np.ndarray:
    """`[group][depth][columns]` becomes `[group][columns / width][depth][width]`."""
    groups, depth, columns = weight.shape
    if columns % width:
        weight = np.pad(weight, ((0, 0), (0, 0), (0, -columns % width)))
    return np.ascontiguousarray(weight.reshape(groups, depth, -1, width).transpose(0, 2, 1, 3))
