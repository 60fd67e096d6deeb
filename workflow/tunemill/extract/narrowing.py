"""Have the kernel that makes a tensor write it in the narrow type that its readers want."""

from collections import defaultdict
from dataclasses import replace

from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.extract import terms
from tunemill.extract.channels import Channels
from tunemill.extract.encodings import Bfloat16, Bytes, Encoding, relu_of
from tunemill.extract.folding import Folder
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.terms import Term, apply
from tunemill.extract.views import Buffer, View
from tunemill.kernels.expression import ROUGH
from tunemill.kernels.kernel import FusedKernel
from tunemill.kernels.pointwise import Pointwise
from tunemill.kernels.rows import Rows
from tunemill.kernels.window import Window


class Narrowing:
    """Nodes are known by their places in the graph, which they keep until `finish`."""

    def __init__(self, graph: KernelGraph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.producers = {b: place for place, node in enumerate(graph.nodes) for b in node.outputs}
        self.readers = {
            buffer: [self.places.get(node) if node else None for node in nodes]
            for buffer, nodes in graph.consumers().items()
        }
        self.encodings: dict[Buffer, dict[str, Encoding]] = defaultdict(dict)
        self.wanted: dict[tuple[Buffer, str], list[tuple[int, int]]] = defaultdict(list)
        """Who takes a buffer in a narrow type: the place of each node, and which operand."""
        self.conversions: dict[int, list[Node]] = defaultdict(list)
        """Kernels that only convert, by the place that they follow."""
        self.to_fold: set[int] = set()

    def ceiling(self, buffer: Buffer) -> float | None:
        """The upper bound of a ReLU that the buffer comes from, if it does."""
        source = self._pooled(buffer) or buffer
        producer = self.nodes[self.producers[source]] if source in self.producers else None
        relu = relu_of(producer.epilogue) if producer and producer.expressions else None
        return relu[1] if relu else None

    def want(self, place: int, operand: int, encoding: Encoding) -> None:
        buffer = encoding.channels.buffer
        self.encodings[buffer][encoding.dtype] = encoding
        self.wanted[buffer, encoding.dtype].append((place, operand))

    def finish(self) -> None:
        self._pool_bytes()
        self._narrow_images()
        for buffer, encodings in self.encodings.items():
            for encoding in encodings.values():
                narrow = self._redirect(buffer, encoding.dtype)
                self._produce(buffer, narrow, encoding, may_replace=len(encodings) == 1)
        self.nodes = list(map(_with_rough_activations, self.nodes))
        for place in sorted(self.to_fold):
            self.nodes[place] = self._folded(self.nodes[place])
        ordered = [[node, *self.conversions[place]] for place, node in enumerate(self.nodes)]
        self.graph.nodes = [node for nodes in (self.conversions[-1], *ordered) for node in nodes]

    def _own_image(self, place: int) -> Buffer | None:
        """The image of a window kernel, if a kernel writes it for this one alone."""
        node = self.nodes[place]
        image = node.operands[0].buffer if node.family is Window else None
        return image if image in self.producers and self.readers[image] == [place] else None

    def _pooled(self, buffer: Buffer) -> Buffer | None:
        """If a plain max pool writes the buffer: its own image."""
        if (place := self.producers.get(buffer)) is None:
            return None
        node = self.nodes[place]
        is_max = isinstance(node.kernel, Window) and node.kernel.reduction == "max"
        is_plain = is_max and node.epilogue.op == "result" and node.operands[0].is_whole
        return self._own_image(place) if is_plain else None

    def _pool_bytes(self) -> None:
        """Rounding keeps the order of numbers, so quantize before a max pool and not after it."""
        for buffer, encodings in list(self.encodings.items()):
            encoding, *others = encodings.values()
            if others or not isinstance(encoding, Bytes) or not (image := self._pooled(buffer)):
                continue
            place, digits = self.producers[buffer], encoding.channels.digits
            if digits not in ((), ((self.nodes[place].shape[3], 1),)):
                continue
            narrow = self._redirect(buffer, encoding.dtype)
            if not self._decode_for_others(buffer, narrow, encoding):
                self._redirect(buffer, encoding.dtype, to=buffer)
                continue
            pool = self.nodes[place]
            pool = pool.changed(pool.operands, {"epilogue": terms.result(encoding.dtype)})
            self.nodes[place] = replace(pool, outputs=(narrow,))
            del self.encodings[buffer]
            self.want(place, 0, replace(encoding, channels=Channels(image, digits)))

    def _narrow_images(self) -> None:
        """A narrow product writes bfloat16 for a pool or a depthwise convolution after it."""
        for place in range(len(self.nodes)):
            image = self._own_image(place)
            producer = image and image not in self.encodings and self.nodes[self.producers[image]]
            if image and producer and producer.kernel.precision != "float32":
                self.want(place, 0, Bfloat16(Channels(image, ())))

    def _redirect(self, buffer: Buffer, dtype: str, to: Buffer | None = None) -> Buffer:
        """Have those who want a buffer in this type read another, by default a new one."""
        narrow = to or self.graph.allocate([buffer.size], dtype).buffer
        for place, index in self.wanted[buffer, dtype]:
            operands = list(self.nodes[place].operands)
            operands[index] = replace(operands[index], buffer=narrow)
            self.nodes[place] = self.nodes[place].changed(operands, {})
        return narrow

    def _produce(
        self, buffer: Buffer, narrow: Buffer, encoding: Encoding, may_replace: bool
    ) -> None:
        """In place of the float32 tensor, or beside it, or else by a kernel of its own."""
        place = self.producers.get(buffer, -1)
        producer = self.nodes[place] if place >= 0 else None
        spread = encoding.channels.spread
        if producer and isinstance(producer.kernel, FusedKernel) and len(producer.outputs) == 1:
            written, shape = producer.kernel.output_shape, producer.shape
            epilogue = encoding.encode(
                producer.epilogue,
                lambda v: (x := spread(v).reshape(written)) and x.broadcast(shape),
            )
            if may_replace and epilogue and self._decode_for_others(buffer, narrow, encoding):
                producer = self.nodes[place].changed(producer.operands, {"epilogue": epilogue})
                self.nodes[place] = replace(producer, outputs=(narrow,))
            else:
                second = encoding.encode(terms.result(), lambda v: spread(v).reshape([buffer.size]))
                assert second is not None
                producer = producer.changed(producer.operands, {"narrowed": second})
                self.nodes[place] = replace(producer, outputs=(buffer, narrow))
            if isinstance(encoding, Bytes):
                self.to_fold.add(place)
            return
        shape = spread(View.whole(buffer, [buffer.size])).shape
        epilogue = encoding.encode(terms.read(View.whole(buffer, shape)), spread)
        assert epilogue is not None
        node = self._folded(Node.of(Pointwise, [], {"epilogue": epilogue}, shape=shape))
        modules = self.nodes[self.wanted[buffer, encoding.dtype][0][0]].modules[:1]
        self.conversions[place].append(replace(node, outputs=(narrow,), modules=modules))

    def _decode_for_others(self, buffer: Buffer, narrow: Buffer, encoding: Encoding) -> bool:
        """Let the buffer's other readers, such as a residual sum, take the narrow tensor too.

        Not after a norm: in a transformer, its errors would add up along the residual sums.
        """
        changed = {}
        for place in self.readers[buffer]:
            if place is None or any(view.buffer == buffer for view in self.nodes[place].operands):
                return False
            node = self.nodes[place]
            views = [view for view in node.views if view.buffer == buffer]
            if not views:
                continue
            decoded = {view: encoding.decode(replace(view, buffer=narrow), view) for view in views}
            values = {view: term for view, term in decoded.items() if term}
            is_norm = self.nodes[self.producers[buffer]].family is Rows
            if is_norm or node.kernel.precision == "float32" or len(values) < len(decoded):
                return False
            expressions = {name: x.substitute(values) for name, x in node.expressions.items()}
            changed[place] = node.changed(node.operands, expressions)
        for place, node in changed.items():
            self.nodes[place] = node
        return True

    def _folded(self, node: Node) -> Node:
        folder = Folder(self.graph)
        expressions = {name: folder.fold(term) for name, term in node.expressions.items()}
        return node.changed(node.operands, expressions)


def _with_rough_activations(node: Node) -> Node:
    """If the kernel's input or its only output is rounded to a narrow type."""
    if not isinstance(kernel := node.kernel, FusedKernel):
        return node
    rounds = BFLOAT16 in (kernel.epilogue.dtype, *(view.dtype for view in node.operands[:1]))
    if not (rounds or kernel.precision != "float32" or (kernel.quantizes and not kernel.narrowed)):
        return node

    def rough(term: Term) -> Term:
        has_one = term.op in ROUGH and term.dtype == "float32"
        return apply(ROUGH[term.op], *term.args) if has_one else term

    return node.changed(node.operands, {k: x.rewritten(rough) for k, x in node.expressions.items()})
