"""The blocked layout: a product writes `[block of columns][row][column]` for its only reader.

Each thread then writes a stretch of memory of its own, and each head of an attention is contiguous.
"""

from dataclasses import replace
from math import gcd

from tunemill.backends.cpu import jobs
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.rewrites import Rewrite, are_float32
from tunemill.extract.views import View, coalesce
from tunemill.kernels.access import Mode
from tunemill.kernels.attention import Attention
from tunemill.targets.target import Cpu

_WIDEST_BLOCK = 192


def block_columns(graph: KernelGraph, product: Node, reader: Node, cpu: Cpu) -> Rewrite | None:
    if product.dense_product is None or not are_float32(product, reader):
        return None
    (groups, rows, columns), buffer = product.shape, product.outputs[0]
    read = [view for view in reader.views if view.buffer == buffer]
    if reader.family is Attention:
        width = read[0].shape[2]
    elif reader.is_batched_product and read == [reader.operands[0]]:
        width = gcd(columns, _WIDEST_BLOCK)
    else:
        return None
    fits = 2 * cpu.lanes <= width < columns and columns % width == width % cpu.lanes == 0
    if not fits or not jobs.leaves_cache(product.shape, cpu):
        return None
    count, blocked = columns // width, graph.allocate(product.shape, buffer.dtype)

    def regrouped(view: View) -> View | None:
        split = view.reshape((*view.shape[:2], count, width))
        return split and split.group([0, 2], [1], [3])

    left, weight = product.operands
    left = left.group([0], [], [1], [2]).broadcast((groups, count, *left.shape[1:]))
    panels, epilogue = regrouped(weight), product.epilogue.map_views(regrouped)
    levels = [(width, 1), (count, rows * width), (rows, width), (groups, rows * columns)]
    moved = {view: with_new_strides(replace(view, buffer=blocked.buffer), levels) for view in read}
    if panels is None or epilogue is None or None in moved.values():
        return None
    operands, shape = [left.group([0, 1], [2], [3]), panels], (groups * count, rows, width)
    writer = product.changed(operands, {"epilogue": epilogue}, shape=shape)
    new = (
        replace(writer, outputs=(blocked.buffer,)),
        reader.map_views(lambda view: moved.get(view) or view),
    )
    return Rewrite("blocked layout", (product, reader), new)


def with_new_strides(view: View, levels: list[Mode]) -> View | None:
    """The view of the same elements once the buffer's axes have new strides. `levels` has each
    axis's size and new stride, the innermost first. None where no strides can express it."""
    units, last, offset = [], [], 0
    unit = 1
    for size, stride in levels:
        units.append(unit)
        last.append(view.offset // unit % size)
        offset, unit = offset + last[-1] * stride, unit * size
    axes = []
    for axis in view.axes:
        modes = []
        for size, stride in reversed(axis):
            while stride and size > 1:
                level = max(at for at, unit in enumerate(units) if unit <= stride)
                step, (length, new) = stride // units[level], levels[level]
                count = min(size, -(-length // step))
                last[level] += (count - 1) * step
                if stride % units[level] or size % count or last[level] >= length:
                    return None
                modes.append((count, step * new))
                size, stride = size // count, stride * count
            modes.append((size, 0))
        axes.append(coalesce(reversed(modes)))
    return replace(view, offset=offset, axes=tuple(axes))
