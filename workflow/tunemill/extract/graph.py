"""The graph of kernel calls that lowering builds and fusion rewrites."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

from tunemill.extract import terms
from tunemill.extract.terms import Term
from tunemill.extract.views import Buffer, View
from tunemill.kernels.kernel import Kernel
from tunemill.kernels.pointwise import Pointwise


@dataclass(eq=False)
class Node:
    """One kernel call in the making."""

    family: type[Kernel]
    operands: list[View]
    outputs: list[Buffer]
    fields: dict[str, Any]
    """The family's own fields, as they will be."""
    expressions: dict[str, Term]
    """Its expression fields, in the order of the kernel's arguments."""
    modules: list[str]
    origins: set[int] = field(default_factory=set)
    """The places, in the graph before fusion, of the kernels that it is made of."""
    fuses: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fields["shape"]

    @property
    def epilogue(self) -> Term:
        return self.expressions["epilogue"]

    @property
    def is_elementwise(self) -> bool:
        return self.family is Pointwise and not self.operands

    @property
    def views(self) -> list[View]:
        """One for each of the kernel's inputs."""
        return self.operands + [view for term in self.expressions.values() for view in term.views]

    def map_views(self, change: Callable[[View], View]) -> None:
        self.operands = [change(view) for view in self.operands]
        for name, term in self.expressions.items():
            self.expressions[name] = term.substitute({v: terms.read(change(v)) for v in term.views})

    def kernel(self) -> Kernel:
        expressions = {name: term.expression() for name, term in self.expressions.items()}
        operands = {"operands": tuple(view.access() for view in self.operands)}
        return self.family(**self.fields, **expressions, **operands)


@dataclass
class Graph:
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """Each after those it reads."""
    module: str = ""
    """The PyTorch module that new nodes come from."""

    def add(
        self,
        family: type[Kernel],
        operands: Sequence[View],
        epilogue: Term,
        shape: Sequence[int],
        output_shape: Sequence[int] | None = None,
        **fields: Any,
    ) -> View:
        """Add a fused kernel, and return its output."""
        output_shape = shape if output_shape is None else output_shape
        output = Buffer(prod(output_shape), epilogue.dtype)
        fields["shape"] = tuple(shape)
        node = Node(family, list(operands), [output], fields, {"epilogue": epilogue}, [self.module])
        self.nodes.append(node)
        return View.whole(output, output_shape)

    def copy(self, view: View) -> View:
        """The same elements in a row-major buffer of their own."""
        if view.is_constant:
            return View.constant(view.shape, view.dtype, view.array)
        return self.add(Pointwise, [], terms.read(view), view.shape)

    def contiguous(self, view: View) -> View:
        return view if view.is_whole else self.copy(view)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        return view.reshape(shape) or View.whole(self.copy(view).buffer, shape)

    def prune(self) -> None:
        """Drop what no output depends on."""
        needed = {view.buffer for view in self.outputs}
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(view.buffer for view in node.views)
                kept.append(node)
        self.nodes = kept[::-1]

    def producers(self) -> dict[Buffer, Node]:
        return {buffer: node for node in self.nodes for buffer in node.outputs}

    def consumers(self) -> dict[Buffer, set[Node | None]]:
        """None stands for the graph's caller."""
        readers: dict[Buffer, set[Node | None]] = defaultdict(set)
        for node in self.nodes:
            for view in node.views:
                readers[view.buffer].add(node)
        for view in self.outputs:
            readers[view.buffer].add(None)
        return readers
