"""Fetch the next block of weights while this one is multiplied.

In a whole model the weights come from memory, and a processor's own prefetcher only runs while
the first tile of rows streams a block. Spread over all the tiles, the traffic hides behind the
arithmetic. TVM has no schedule primitive for this, so a schedule marks two loops and a pass of
our pipeline adds the instructions. TVM's own pipeline ignores the marks.
"""

import re
from math import prod

import numpy as np
import tvm_ffi
from tvm import DataType, sym, tirx
from tvm.ir import TensorLoad
from tvm.s_tir.schedule import LoopRV

from tunemill.backends.cpu.nest import Nest, ceil_div
from tunemill.support.rewriting import analyzer_for, find, replace_variables, substitute, with_body

_BLOCK = "tunemill.prefetch_block"
_STEP = "tunemill.prefetch_step"
_AHEAD = "tunemill.prefetch_ahead"
_SCATTERED = re.compile(r"out|product|narrow|operand\d+|mask\d+|k|v")
"""By their names in the workloads."""
_MOST_LINES = 48
_LINE_BYTES = 64
_LEAST_LEAD_BYTES = 4096
"""About how much a kernel consumes while one fetch from memory completes."""
_FIRST_LEVEL, _SECOND_LEVEL = 3, 2
"""Caches, as LLVM numbers them."""


def prefetch_weights(nest: Nest, tiles: LoopRV, step: LoopRV, block: int) -> None:
    """While `tiles` reuses `block` elements of `weight`, fetch a little more in each `step`."""
    nest.sch.annotate(tiles, _BLOCK, block)
    nest.sch.annotate(step, _STEP, 1)


def prefetch_activations(nest: Nest, tiles: LoopRV, ahead: int) -> None:
    """In each step of `tiles`, fetch what a later one writes, and what it reads far apart. Those
    lines are often in another core's cache, and too scattered for a processor's own prefetcher."""
    nest.sch.annotate(tiles, _AHEAD, ahead)


def prefetch_next_tiles(body: tirx.Stmt) -> tirx.Stmt:
    analyzer = analyzer_for(body)

    def visit(tiles: tirx.For) -> tirx.Stmt:
        if _AHEAD not in tiles.annotations:
            return tiles
        loops, own = find(tiles.body, tirx.For), tiles.loop_var
        first, fetches = {loop.loop_var: 0 for loop in loops}, {}
        later = {own: own + int(tiles.annotations[_AHEAD])}
        places = [(x.buffer, x.indices[0], 1) for x in find(tiles, tirx.BufferStore)]
        places += [(x.source, x.indices[0], 0) for x in find(tiles, TensorLoad)]
        for buffer, index, writes in places:
            if _SCATTERED.fullmatch(buffer.name) and own in set(find(index, tirx.Var)):
                start = substitute(index, first)
                for offset in _lines(buffer, index, loops, analyzer):
                    address = replace_variables(start, later) + offset
                    fetches[buffer, offset] = _fetch(buffer, address, writes, _FIRST_LEVEL)
        return with_body(tiles, tirx.SeqStmt([*fetches.values(), tiles.body])) if fetches else tiles

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def _lines(
    buffer: tirx.Buffer, index: tirx.Expr, loops: list[tirx.For], analyzer: sym.Analyzer
) -> list[int]:
    """Where the cache lines that these loops touch start, counted from the first element."""
    used, offsets = set(find(index, tirx.Var)), np.zeros(1, np.int64)
    first, per_line = (
        {x.loop_var: 0 for x in loops},
        _LINE_BYTES // DataType(str(buffer.dtype)).itemsize,
    )
    for loop in {x.loop_var: x for x in loops if x.loop_var in used}.values():
        step = analyzer.simplify(
            substitute(index, first | {loop.loop_var: 1}) - substitute(index, first)
        )
        if not isinstance(step, tirx.IntImm) or not isinstance(loop.extent, tirx.IntImm):
            return []
        offsets = np.add.outer(offsets, np.arange(int(loop.extent)) * int(step)).reshape(-1)
    lines = np.unique(offsets // per_line * per_line)
    return lines.tolist() if len(lines) <= _MOST_LINES else []


def _fetch(buffer: tirx.Buffer, index: tirx.Expr, writes: int, cache: int) -> tirx.Stmt:
    """As data (1). It never faults."""
    address = tirx.address_of(tirx.BufferLoad(buffer, [index]))
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, writes, cache, 1))


def insert_prefetches(body: tirx.Stmt) -> tirx.Stmt:
    def visit(tiles: tirx.For) -> tirx.Stmt:
        if _BLOCK not in tiles.annotations:
            return tiles
        loops = find(tiles, tirx.For)

        def insert(step: tirx.For) -> tirx.Stmt:
            if _STEP not in step.annotations:
                return step
            var = step.loop_var
            around = [loop for loop in loops if var in {f.loop_var for f in find(loop, tirx.For)}]
            return _with_prefetches(step, around, loops, int(tiles.annotations[_BLOCK]))

        return tvm_ffi.structural_map(tiles, (tirx.For, insert))

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def _with_prefetches(
    step: tirx.For, around: list[tirx.For], loops: list[tirx.For], block: int
) -> tirx.For:
    load = next((x for x in find(step, TensorLoad) if x.source.name.startswith("weight")), None)
    if load is None:
        return step
    start = substitute(load.indices[0], {loop.loop_var: 0 for loop in loops})
    extents = [int(loop.extent) for loop in around]
    stride = ceil_div(block, prod(extents))
    done = sum(loop.loop_var * prod(extents[i + 1 :]) for i, loop in enumerate(around))
    # Keep the distance as short as the first pass allows: fetching past the end is wasted.
    moving = set(find(load.indices[0], tirx.Var))
    passes = prod(int(loop.extent) for loop in around if loop.loop_var not in moving)
    itemsize = DataType(str(load.source.dtype)).itemsize
    lead = _LEAST_LEAD_BYTES // itemsize
    ahead = start + min(block - block // passes + lead, block) + done * stride
    cache = _FIRST_LEVEL if passes == 1 else _SECOND_LEVEL
    lines = range(0, stride, _LINE_BYTES // itemsize)
    fetches = [_fetch(load.source, ahead + offset, 0, cache) for offset in lines]
    return with_body(step, tirx.SeqStmt([*fetches, step.body]))
