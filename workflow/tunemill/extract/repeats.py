"""The steps of an unrolled loop become one kernel, which is given a part of each buffer.

Each step of a recurrent cell reads another slice. With the offset built into the kernel, every step
would be a task to tune and a function to compile.
"""

from collections import defaultdict
from functools import partial

from tvm import DataType

from tunemill.bundle.weights import ALIGNMENT
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.views import Buffer, View
from tunemill.kernels.kernel import Kernel

_MOST_COPIES = 16
"""Up to this many, kernels keep their offsets, which costs nothing when they are called."""


def share_repeated_kernels(graph: KernelGraph) -> dict[str, tuple[str, ...]]:
    """Run this pass last: the others cannot handle parts of buffers.

    Returns the ids of the tasks that it replaced, by the id of the task that they share.
    """
    groups: dict[Kernel, dict[int, Node]] = defaultdict(dict)
    for place, node in enumerate(graph.nodes):
        if node.expressions and any(view.offset and not view.is_constant for view in node.views):
            moved = node.map_views(partial(_part, graph))
            groups[moved.kernel][place] = moved
    replaced = {}
    for shared, group in groups.items():
        copies = tuple(dict.fromkeys(graph.nodes[place].kernel.task_id for place in group))
        if len(copies) > _MOST_COPIES:
            replaced[shared.task_id] = copies
            for place, moved in group.items():
                graph.nodes[place] = moved
    return replaced


def _part(graph: KernelGraph, view: View) -> View:
    """The same elements, in the shortest aligned part of their buffer."""
    if view.is_constant:
        return view
    offset = view.offset % (ALIGNMENT // DataType(view.dtype).itemsize)
    size = offset + 1 + sum((size - 1) * stride for size, stride in view.modes)
    if size == view.buffer.size:
        return view
    part = Buffer(next(graph.numbers), size, view.dtype, within=(view.buffer, view.offset - offset))
    return View(part, offset, view.axes)
