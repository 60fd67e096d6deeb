"""Products of one input with several weights, as for Q, K and V, become one batched product."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunemill.extract import terms
from tunemill.extract.graph import Graph, Node
from tunemill.extract.views import Buffer, View
from tunemill.kernels.product import Product


def merge_siblings(graph: Graph) -> None:
    consumers = graph.consumers()
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.family is not Product or node.shape[0] > 1 or node.fields["interleaved"]:
            continue
        # The caller and generic kernels take whole buffers, not parts of one.
        strided = all(reader and reader.expressions for reader in consumers[node.outputs[0]])
        if node.fuses and strided and all(view.is_constant for view in node.views[1:]):
            families[node.operands[0], node.kernel()].append(node)

    moved: dict[Buffer, tuple[Buffer, int]] = {}
    for first, *others in families.values():
        if not others:
            continue
        nodes, count = [first, *others], 1 + len(others)
        size = first.outputs[0].size
        output = Buffer(count * size, first.outputs[0].dtype)
        moved |= {node.outputs[0]: (output, index * size) for index, node in enumerate(nodes)}
        left = first.operands[0]
        weight, *stacked = map(_stack, zip(*(node.views[1:] for node in nodes), strict=True))
        operands = dict(zip(first.epilogue.views, map(terms.read, stacked), strict=True))
        first.operands = [left.broadcast((count, *left.shape[1:])), weight]
        first.expressions["epilogue"] = first.epilogue.substitute(operands)
        first.fields = first.fields | {"shape": (count, *first.shape[1:])}
        first.outputs = [output]
        first.origins = {origin for node in nodes for origin in node.origins}
        first.modules = [module for node in nodes for module in node.modules]

    def redirect(view: View) -> View:
        buffer, offset = moved.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=view.offset + offset)

    for node in graph.nodes:
        node.map_views(redirect)
    graph.prune()


def _stack(views: Sequence[View]) -> View:
    """Constants of one layout, one after another along the first axis."""
    access = views[0].access()

    def load() -> np.ndarray:
        return np.stack([view.array(repeats=False) for view in views])

    buffer = Buffer(len(views) * access.size, access.dtype, load)
    return View(buffer, 0, (((len(views), access.size),), *access.axes[1:]))
