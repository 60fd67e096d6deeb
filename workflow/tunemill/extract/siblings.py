"""Products of one input with several weights, as for Q, K and V, become one batched product."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.views import Concatenation, View


def merge_siblings(graph: KernelGraph) -> None:
    consumers = graph.consumers()
    siblings: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not node.is_batched_product or node.shape[0] > 1 or len(node.outputs) > 1:
            continue
        # The caller and generic kernels take whole buffers, not parts of one.
        strided = all(reader and reader.expressions for reader in consumers[node.outputs[0]])
        if node.fuses and strided and all(view.is_constant for view in node.views[1:]):
            siblings[node.operands[0], node.kernel].append(node)

    merged = {nodes[0]: _merged(graph, nodes) for nodes in siblings.values() if len(nodes) > 1}
    moved = {
        node.outputs[0]: (merged[nodes[0]].outputs[0], index * node.outputs[0].size)
        for nodes in siblings.values()
        for index, node in enumerate(nodes)
        if nodes[0] in merged
    }

    def redirect(view: View) -> View:
        buffer, offset = moved.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=view.offset + offset)

    graph.nodes = [merged.get(node, node).map_views(redirect) for node in graph.nodes]


def _merged(graph: KernelGraph, nodes: list[Node]) -> Node:
    first, count = nodes[0], len(nodes)
    constants = zip(*(node.views[1:] for node in nodes), strict=True)
    weight, *stacked = (_stack(graph, views) for views in constants)
    reads = dict(zip(first.epilogue.views, map(terms.read, stacked), strict=True))
    left, shape = first.operands[0], (count, *first.shape[1:])
    operands = [left.broadcast((count, *left.shape[1:])), weight]
    return replace(
        first.changed(operands, {"epilogue": first.epilogue.substitute(reads)}, shape=shape),
        outputs=(graph.allocate(shape, first.epilogue.dtype).buffer,),
        origins=frozenset(origin for node in nodes for origin in node.origins),
        modules=tuple(module for node in nodes for module in node.modules),
    )


def _stack(graph: KernelGraph, views: Sequence[View]) -> View:
    """Constants of one layout, one after another along the first axis."""
    access, parts = views[0].access(), tuple(view.without_repeats() for view in views)
    stack = graph.allocate((len(views), access.size), access.dtype, Concatenation(parts))
    return replace(stack, axes=(((len(views), access.size),), *access.axes[1:]))
