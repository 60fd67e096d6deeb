"""Fusion: fewer kernels, and fewer trips through memory."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.terms import Term
from tunemill.extract.views import Buffer
from tunemill.kernels.attention import Attention
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.product import Product
from tunemill.kernels.rows import Rows
from tunemill.kernels.window import Window

# These bound the code of one kernel. Task ids depend on where they cut a chain.
_LARGEST_TERM = 250
_DEEPEST_NESTING = 2


def _buildable(term: Term) -> bool:
    return term.size <= _LARGEST_TERM and term.nesting <= _DEEPEST_NESTING


class _Links:
    """Each buffer's producer and consumers, kept up to date while nodes are merged."""

    def __init__(self, graph: KernelGraph) -> None:
        self.producers = {buffer: node for node in graph.nodes for buffer in node.outputs}
        self.consumers = graph.consumers()
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.absorbed: set[Node] = set()
        self._nodes = graph.nodes

    def feeder(self, node: Node, buffer: Buffer) -> Node | None:
        """The buffer's producer, if only this node reads it, and reads it as it was written."""
        in_order = all(view.is_whole for view in node.views if view.buffer == buffer)
        alone = self.consumers[buffer] == {node}
        # TVM 0.27 rounds to bfloat16 only when it stores, so that store must stay.
        rounds = buffer.dtype == "bfloat16"
        producer = self.producers.get(buffer)
        allowed = node.fuses and producer is not None and producer.fuses
        return producer if allowed and in_order and alone and not rounds else None

    def merge(self, node: Node, fused: Node, *producers: Node) -> Node:
        """Put `fused` in the place of a node and of the producers that fed only it."""
        parts = (*producers, node)
        fused = replace(
            fused,
            outputs=node.outputs,
            modules=tuple(dict.fromkeys(module for part in parts for module in part.modules)),
            origins=frozenset(origin for part in parts for origin in part.origins),
        )
        for part in parts:
            for view in part.views:
                self.consumers[view.buffer].discard(part)
                self.consumers[view.buffer].add(fused)
        self.absorbed.update(producers)
        self.producers[node.outputs[0]] = fused
        self.places[fused] = self.places[node]
        self._nodes[self.places[node]] = fused
        return fused


def _reshaped(term: Term, shape: tuple[int, ...]) -> Term | None:
    return term.map_views(lambda view: view.reshape(shape))


def _inline(term: Term, buffer: Buffer, value: Term) -> Term:
    return term.substitute({view: value for view in term.views if view.buffer == buffer})


def fuse_chains(graph: KernelGraph) -> None:
    """Merge elementwise kernels with each other and into a softmax, where attention finds them."""
    _inline_into(graph, lambda node: node.is_elementwise or _is_softmax(node))


def fuse_prologues(graph: KernelGraph) -> None:
    """An elementwise kernel that became no epilogue moves into the row kernel that reads it."""
    _inline_into(graph, lambda node: node.family is Rows)


def _is_softmax(node: Node) -> bool:
    return node.family is Rows and node.epilogue.op == "softmax"


def _inline_into(graph: KernelGraph, takes: Callable[[Node], bool]) -> None:
    links = _Links(graph)
    for node in reversed(graph.nodes):
        while node not in links.absorbed and takes(node) and (fused := _inline_one(links, node)):
            node = fused


def _inline_one(links: _Links, node: Node) -> Node | None:
    for view in node.views:
        producer = links.feeder(node, view.buffer)
        if producer is None or not producer.is_elementwise:
            continue
        if value := _reshaped(producer.epilogue, node.shape):
            fused = _inline(node.epilogue, view.buffer, value)
            if _buildable(fused):
                return links.merge(node, node.changed(node.operands, {"epilogue": fused}), producer)
    return None


def fuse_attention(graph: KernelGraph) -> None:
    """A product, a softmax along its rows and a product with that become one kernel."""
    links = _Links(graph)
    for node in graph.nodes:
        if not node.is_batched_product:
            continue
        shares, values = node.operands
        softmax = links.feeder(node, shares.buffer)
        if softmax is None or not _is_softmax(softmax):
            continue
        rows = (prod(shares.shape[:2]), shares.shape[2], 1)
        if softmax.shape != rows or values.buffer == shares.buffer:
            continue
        feeders = (links.feeder(softmax, view.buffer) for view in softmax.views)
        products = (feeder for feeder in feeders if feeder and feeder.family is Product)
        scores = next((product for product in products if product.shape == shares.shape), None)
        logits = _reshaped(softmax.epilogue.args[0], shares.shape)
        if scores is None or logits is None or not scores.is_batched_product:
            continue
        score = _inline(logits, scores.outputs[0], terms.result())
        turned = score.substitute({v: terms.read(v.permute((0, 2, 1))) for v in score.views})
        operands = [scores.operands[0], scores.operands[1].permute((0, 2, 1)), values]
        expressions = {"score": turned, "epilogue": node.epilogue}
        attention = Node.of(Attention, operands, expressions, shape=node.shape)
        links.merge(node, attention, scores, softmax)


def fuse_epilogues(graph: KernelGraph) -> None:
    """An elementwise kernel becomes the epilogue of the latest kernel that feeds it alone."""
    links = _Links(graph)
    for node in graph.nodes:
        if not node.is_elementwise:
            continue
        feeders = {links.feeder(node, view.buffer) for view in node.views}
        fusable = [feeder for feeder in feeders if feeder and "epilogue" in feeder.expressions]
        for producer in sorted(fusable, key=links.places.__getitem__, reverse=True):
            if fused := _epilogue(producer, node):
                # It runs in the elementwise kernel's place, where all its operands exist.
                longer = producer.changed(producer.operands, {"epilogue": fused})
                links.merge(node, longer, producer)
                break


def _epilogue(producer: Node, node: Node) -> Term | None:
    shape = producer.shape
    written = producer.kernel.output_shape if isinstance(producer.kernel, Rows) else shape
    term = node.epilogue.map_views(lambda view: (v := view.reshape(written)) and v.broadcast(shape))
    fused = term and _inline(term, producer.outputs[0], producer.epilogue)
    return fused if fused and _buildable(fused) else None


def fuse_expansions(graph: KernelGraph) -> None:
    """A 1x1 convolution joins the depthwise one that alone reads its wide output."""
    links = _Links(graph)
    for node in graph.nodes:
        if node.family is not Window or len(node.operands) < 2:
            continue
        image, taps = node.operands
        product = links.feeder(node, image.buffer)
        if product is None or type(product.kernel) is not Product:
            continue
        batch, height, width, channels = image.shape
        left, weight = product.operands
        elsewhere = image.buffer in (view.buffer for view in node.views[1:])
        if (
            product.shape != (1, batch * height * width, channels)
            or len(left.axes[2]) > 1
            or product.kernel.diagonal > 1
            or not weight.is_constant
            or elsewhere
        ):
            continue
        expressions = {"expansion": product.epilogue, "epilogue": node.epilogue}
        fields = dict(node.kernel, image=(height, width))
        links.merge(node, Node.of(Expansion, [left, weight, taps], expressions, **fields), product)


def merge_axes(graph: KernelGraph) -> None:
    graph.nodes = [with_fewest_axes(node) if node.is_elementwise else node for node in graph.nodes]


def with_fewest_axes(node: Node) -> Node:
    """An elementwise kernel whose last axis is as long as it can be."""
    groups: list[list[int]] = []
    views = node.epilogue.views
    for axis, size in enumerate(node.shape):
        if size == 1:
            continue
        if groups and all(len(view.group([*groups[-1], axis]).axes[0]) == 1 for view in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    groups = groups or [[]]
    shape = tuple(prod(node.shape[axis] for axis in group) for group in groups)
    epilogue = node.epilogue.substitute({v: terms.read(v.group(*groups)) for v in views})
    return node.changed([], {"epilogue": epilogue}, shape=shape)
