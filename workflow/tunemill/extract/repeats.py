"""The steps of an unrolled loop become one kernel, which is given a part of each buffer.

Each step of a recurrent cell reads another slice. With the offset built into the kernel, every step
would be a task to tune and a function to compile.
"""

from collections import defaultdict
from dataclasses import replace

from tvm import DataType

from tunemill.extract.graph import Graph, Node
from tunemill.extract.views import Buffer, View
from tunemill.kernels.kernel import Kernel

_MOST_COPIES = 16
"""Up to this many, kernels keep their offsets, which costs nothing when they are called."""
_ALIGNMENT = 64
"""In bytes. TVM's kernels assume it of every argument."""


def share_repeated_kernels(graph: Graph) -> dict[Node, Kernel]:
    """The last pass: the others do not know parts of buffers. Returns the kernels it replaced."""
    groups: dict[Kernel, dict[Node, Node]] = defaultdict(dict)
    for node in graph.nodes:
        if node.expressions and any(view.offset and not view.is_constant for view in node.views):
            moved = replace(node, expressions=dict(node.expressions))
            moved.map_views(_part)
            groups[moved.kernel()][node] = moved
    replaced: dict[Node, Kernel] = {}
    for group in groups.values():
        kernels = {node: node.kernel() for node in group}
        if len(set(kernels.values())) > _MOST_COPIES:
            replaced |= kernels
            for node, moved in group.items():
                node.operands, node.expressions = moved.operands, moved.expressions
    return replaced


def _part(view: View) -> View:
    """The same elements, in the shortest aligned part of their buffer."""
    if view.is_constant:
        return view
    offset = view.offset % (_ALIGNMENT // DataType(view.dtype).itemsize)
    size = offset + 1 + sum((size - 1) * stride for size, stride in view.modes)
    if size == view.buffer.size:
        return view
    part = Buffer(size, view.dtype, within=(view.buffer, view.offset - offset))
    return View(part, offset, view.axes)
