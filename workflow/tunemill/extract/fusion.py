"""Fusion: fewer kernels, and fewer trips through memory."""

from collections.abc import Callable
from math import prod
from operator import methodcaller

from tunemill.extract import terms
from tunemill.extract.graph import Graph, Node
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
    """Who writes and reads each buffer, kept true while nodes are merged."""

    def __init__(self, graph: Graph) -> None:
        self.producers = graph.producers()
        self.consumers = graph.consumers()

    def feeder(self, node: Node, buffer: Buffer) -> Node | None:
        """The buffer's producer, if only this node reads it, and reads it as it was written."""
        in_order = all(view.is_whole for view in node.views if view.buffer is buffer)
        alone = self.consumers[buffer] == {node}
        # TVM 0.27 rounds to bfloat16 only when it stores, so that store must stay.
        rounds = buffer.dtype == "bfloat16"
        producer = self.producers.get(buffer)
        allowed = node.fuses and producer is not None and producer.fuses
        return producer if allowed and in_order and alone and not rounds else None

    def absorb(self, node: Node, other: Node) -> None:
        node.modules = list(dict.fromkeys(other.modules + node.modules))
        node.origins |= other.origins
        for view in other.views:
            self.consumers[view.buffer].discard(other)
            self.consumers[view.buffer].add(node)


def _reshaped(term: Term, shape: tuple[int, ...]) -> Term | None:
    return term.map_views(lambda view: view.reshape(shape))


def _inline(term: Term, buffer: Buffer, value: Term) -> Term:
    return term.substitute({view: value for view in term.views if view.buffer is buffer})


def fuse_chains(graph: Graph) -> None:
    """Elementwise kernels join, and what leads to a softmax joins that, ready for attention."""
    _inline_into(graph, lambda node: node.is_elementwise or _is_softmax(node))


def fuse_prologues(graph: Graph) -> None:
    """What found no epilogue moves into the row kernel that reads it."""
    _inline_into(graph, lambda node: node.family is Rows)


def _is_softmax(node: Node) -> bool:
    return node.family is Rows and node.epilogue.op == "softmax"


def _inline_into(graph: Graph, takes: Callable[[Node], bool]) -> None:
    links, gone = _Links(graph), set()
    for node in reversed(graph.nodes):
        while node not in gone and takes(node) and (inlined := _inline_one(links, node)):
            gone.add(inlined)
    graph.prune()


def _inline_one(links: _Links, node: Node) -> Node | None:
    for view in node.views:
        producer = links.feeder(node, view.buffer)
        if producer is None or not producer.is_elementwise:
            continue
        if value := _reshaped(producer.epilogue, node.shape):
            fused = _inline(node.epilogue, view.buffer, value)
            if _buildable(fused):
                node.expressions["epilogue"] = fused
                links.absorb(node, producer)
                return producer
    return None


def fuse_attention(graph: Graph) -> None:
    """A product, a softmax along its rows and a product with that become one kernel."""
    links = _Links(graph)
    for node in graph.nodes:
        if node.family is not Product or node.fields["interleaved"]:
            continue
        shares, values = node.operands
        softmax = links.feeder(node, shares.buffer)
        if softmax is None or not _is_softmax(softmax):
            continue
        if (
            softmax.shape != (prod(shares.shape[:2]), shares.shape[2], 1)
            or values.buffer is shares.buffer
        ):
            continue
        feeders = (links.feeder(softmax, view.buffer) for view in softmax.views)
        scores = next(
            (f for f in feeders if f and f.family is Product and f.shape == shares.shape), None
        )
        logits = _reshaped(softmax.epilogue.args[0], shares.shape)
        if scores is None or logits is None or scores.fields["interleaved"]:
            continue
        score = _inline(logits, scores.outputs[0], terms.result())
        turned = score.substitute({v: terms.read(v.permute((0, 2, 1))) for v in score.views})
        node.family, node.fields = Attention, {"shape": node.shape}
        node.operands = [scores.operands[0], scores.operands[1].permute((0, 2, 1)), values]
        node.expressions = {"score": turned, "epilogue": node.epilogue}
        links.absorb(node, softmax)
        links.absorb(node, scores)
    graph.prune()


def fuse_epilogues(graph: Graph) -> None:
    """An elementwise kernel becomes the epilogue of the latest kernel that feeds it alone."""
    links = _Links(graph)
    place = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if not node.is_elementwise:
            continue
        feeders = {links.feeder(node, view.buffer) for view in node.views}
        fusable = [feeder for feeder in feeders if feeder and "epilogue" in feeder.expressions]
        for producer in sorted(fusable, key=place.__getitem__, reverse=True):
            if fused := _epilogue(producer, node):
                # It runs in the elementwise kernel's place, where all its operands exist.
                node.family, node.fields = producer.family, producer.fields
                node.operands = producer.operands
                node.expressions = producer.expressions | {"epilogue": fused}
                links.absorb(node, producer)
                break
    graph.prune()


def _epilogue(producer: Node, node: Node) -> Term | None:
    shape = producer.shape
    written = (shape[0], 1, shape[2]) if producer.fields.get("reduced") else shape
    term = node.epilogue.map_views(lambda view: (v := view.reshape(written)) and v.broadcast(shape))
    fused = term and _inline(term, producer.outputs[0], producer.epilogue)
    return fused if fused and _buildable(fused) else None


def fuse_expansions(graph: Graph) -> None:
    """A 1x1 convolution joins the depthwise one that alone reads its wide output."""
    links = _Links(graph)
    for node in graph.nodes:
        if node.family is not Window or len(node.operands) < 2:
            continue
        image, taps = node.operands
        product = links.feeder(node, image.buffer)
        if product is None or product.family is not Product or not product.operands[1].is_constant:
            continue
        batch, height, width, channels = image.shape
        left, weight = product.operands
        elsewhere = image.buffer in (view.buffer for view in node.views[1:])
        if (
            product.shape != (1, batch * height * width, channels)
            or len(left.axes[2]) > 1
            or product.fields["diagonal"] > 1
            or elsewhere
        ):
            continue
        node.family, node.fields = Expansion, node.fields | {"image": (height, width)}
        node.operands = [left, weight, taps]
        node.expressions = {"expansion": product.epilogue, "epilogue": node.epilogue}
        links.absorb(node, product)
    graph.prune()


def merge_axes(graph: Graph) -> None:
    """Give each elementwise kernel the fewest axes, so that its last one is long."""
    for node in graph.nodes:
        if not node.is_elementwise:
            continue
        groups: list[list[int]] = []
        for axis, size in enumerate(node.shape):
            if size == 1:
                continue
            if groups and all(
                len(view.group([*groups[-1], axis]).axes[0]) == 1 for view in node.views
            ):
                groups[-1].append(axis)
            else:
                groups.append([axis])
        groups = groups or [[]]
        shape = tuple(prod(node.shape[axis] for axis in group) for group in groups)
        node.map_views(methodcaller("group", *groups))
        node.fields = node.fields | {"shape": shape}
