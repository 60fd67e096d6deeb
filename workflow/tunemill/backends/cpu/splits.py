"""For many threads: the tile height and the blocks of rows that share a product out best."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tunemill.backends.cpu import jobs, tiles
from tunemill.backends.cpu.nest import ceil_div
from tunemill.targets.target import Cpu

_ROUNDS = (1, 2, 3, 4, 6, 8, 16)
"""The numbers of jobs for each thread that are tried."""
_MOST_ROUNDS = 64
_EXPOSED = 0.25
"""The part of the time to fetch a thread's operands that its arithmetic does not hide."""


class Split(NamedTuple):
    cycles: float
    """Of the busiest thread."""
    height: int
    tiles: int
    """In a block. A job is one block and one panel."""
    by_panel: bool
    """Neighbouring jobs, and so a thread's, share their panel. Otherwise they share their block."""


Sizes = tuple[int, int, int, int]
"""Groups, rows, depth in words, and columns."""


def ranked(sizes: Sizes, width: int, most_rows: int, cpu: Cpu) -> tuple[Split, ...]:
    """The cheapest first. `most_rows` is about what the cache allows in a block."""
    tallest = tiles.tallest(sizes[1], sizes[3], width, cpu)
    return _ranked(sizes, width, most_rows, tallest, cpu.lanes, cpu.threads)


@lru_cache(maxsize=4096)
def _ranked(
    sizes: Sizes, width: int, most_rows: int, tallest: int, lanes: int, threads: int
) -> tuple[Split, ...]:
    groups, rows, depth, columns = sizes
    vectors = ceil_div(jobs.pieces(columns, width), lanes)
    across, fewest = groups * len(vectors), ceil_div(rows, most_rows)
    first = ceil_div(fewest * across, threads) - 1
    counts = {fewest, *(max((first + more) * threads // across, fewest) for more in _ROUNDS)}
    panels = len(vectors) - 1, 1
    found: list[Split] = []
    for height in range(tallest, 0, -1):
        # For a whole panel and for the last one: a large product has too many tiles to list.
        steps = tiles.step_cycles(jobs.pieces(rows, height)[:, None], vectors[[0, -1]])
        if found and groups * depth * (steps @ panels).sum() / threads > min(found).cycles:
            continue
        per_block = {ceil_div(len(steps), count) for count in counts}
        per_block |= {1} if across * len(steps) <= _MOST_ROUNDS * threads else set()
        for size in per_block:
            work = depth * np.add.reduceat(steps, np.arange(0, len(steps), size))
            work = np.repeat(work, panels, axis=1)
            for by_panel in (False, True)[: 1 + (min(work.shape) > 1)]:
                cycles = _cycles(work, sizes, min(size * height, rows), width, by_panel, threads)
                found.append(Split(cycles, height, size, by_panel))
    # Of equal splits, the one with the fewest jobs reuses a panel most.
    return tuple(sorted(found, key=lambda split: (split.cycles, -split.tiles)))


def _cycles(
    work: np.ndarray, sizes: Sizes, block: int, width: int, by_panel: bool, threads: int
) -> float:
    """`work` is `[block][panel]`."""
    groups, _, depth, columns = sizes
    work = work.T if by_panel else work
    arithmetic = jobs.busiest(np.tile(work, (groups, 1)), threads)
    share, inner = ceil_div(groups * work.size, threads), work.shape[1]
    straddles = bool(share % inner and inner % share)
    touched = ceil_div(share, inner) + straddles, min(share, inner * ceil_div(share, work.size))
    panels, blocks = touched if by_panel else touched[::-1]
    left, right = 4 * depth * blocks * block, 4 * depth * min(panels * width, groups * columns)
    readers = ceil_div(groups * work.size, share)
    streaming = jobs.streaming_cycles(right, 4 * groups * depth * columns, readers)
    return max(arithmetic, streaming) + exposed_cycles(left + right)


def exposed_cycles(fetched_bytes: int) -> float:
    return _EXPOSED * fetched_bytes / jobs.SHARED_CACHE_BYTES_PER_CYCLE
