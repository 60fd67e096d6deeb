"""The graph of kernel calls that lowering builds and fusion rewrites."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import prod
from typing import Any, Self

import numpy as np

from tunemill.extract import terms
from tunemill.extract.terms import Term
from tunemill.extract.views import Buffer, Concatenation, InlineValues, Source, View
from tunemill.kernels.kernel import FusedKernel, Kernel
from tunemill.kernels.pointwise import Pointwise
from tunemill.kernels.product import Product


@dataclass(frozen=True, eq=False)
class Node:
    """A kernel, and the buffers that one call of it reads and writes."""

    kernel: Kernel
    operands: tuple[View, ...]
    expressions: dict[str, Term]
    """The kernel's expressions over views, by field name and in the order of its arguments."""
    outputs: tuple[Buffer, ...] = ()
    modules: tuple[str, ...] = ()
    origins: frozenset[int] = frozenset()
    """The places, in the graph before fusion, of the kernels that it is made of."""
    fuses: bool = True

    @classmethod
    def of(
        cls, family: type[Kernel], views: Sequence[View], given: dict[str, Term], /, **fields: Any
    ) -> Self:
        """The kernel's operands and expressions are derived from the views and the terms."""
        fields |= {name: term.expression() for name, term in given.items()}
        fields["operands"] = tuple(view.access() for view in views)
        return cls(family(**fields), tuple(views), given)

    def changed(self, operands: Sequence[View], given: dict[str, Term], **fields: Any) -> Self:
        """A copy with these operands, in which the given expressions and fields are replaced."""
        new = self.of(self.family, operands, self.expressions | given, **dict(self.kernel) | fields)
        return replace(self, kernel=new.kernel, operands=new.operands, expressions=new.expressions)

    def map_views(self, change: Callable[[View], View], **fields: Any) -> Self:
        expressions = {
            name: term.substitute({view: terms.read(change(view)) for view in term.views})
            for name, term in self.expressions.items()
        }
        return self.changed([change(view) for view in self.operands], expressions, **fields)

    @property
    def family(self) -> type[Kernel]:
        return type(self.kernel)

    @property
    def shape(self) -> tuple[int, ...]:
        assert isinstance(self.kernel, FusedKernel)
        return self.kernel.shape

    @property
    def epilogue(self) -> Term:
        return self.expressions["epilogue"]

    @property
    def is_elementwise(self) -> bool:
        return self.family is Pointwise and not self.operands

    @property
    def is_batched_product(self) -> bool:
        """A product whose output is `[group][row][column]`."""
        return type(self.kernel) is Product and not self.kernel.interleaved

    @property
    def dense_product(self) -> Product | None:
        """Its kernel, if that is a batched product with weights and no merged groups."""
        kernel = self.kernel
        if not isinstance(kernel, Product) or not self.is_batched_product or kernel.diagonal > 1:
            return None
        return kernel if self.operands[1].is_constant else None

    @property
    def views(self) -> list[View]:
        """One for each of the kernel's inputs."""
        return [*self.operands, *(v for term in self.expressions.values() for v in term.views)]


@dataclass
class KernelGraph:
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """Each after those it reads."""
    module: str = ""
    """The PyTorch module that new nodes come from."""
    numbers: Iterator[int] = field(default_factory=count)

    def allocate(self, shape: Sequence[int], dtype: str, source: Source | None = None) -> View:
        """The whole of a new buffer."""
        return View.whole(Buffer(next(self.numbers), prod(shape), dtype, source), shape)

    def constant(self, array: np.ndarray) -> View:
        values = InlineValues(b64encode(array.tobytes()).decode())
        return self.allocate(array.shape, array.dtype.name, values)

    def append(self, node: Node, *outputs: View) -> None:
        buffers = tuple(view.buffer for view in outputs)
        self.nodes.append(replace(node, outputs=buffers, modules=(self.module,)))

    def add(
        self,
        family: type[FusedKernel],
        operands: Sequence[View],
        epilogue: Term,
        shape: Sequence[int],
        output_shape: Sequence[int] | None = None,
        **fields: Any,
    ) -> View:
        """Add a fused kernel, and return its output."""
        output = self.allocate(shape if output_shape is None else output_shape, epilogue.dtype)
        self.append(
            Node.of(family, operands, {"epilogue": epilogue}, shape=shape, **fields), output
        )
        return output

    def copy(self, view: View) -> View:
        """The same elements in a row-major buffer of their own."""
        if view.is_constant:
            return self.allocate(view.shape, view.dtype, Concatenation((view,)))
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

    def consumers(self) -> dict[Buffer, set[Node | None]]:
        """None stands for the graph's caller."""
        readers: dict[Buffer, set[Node | None]] = defaultdict(set)
        for node in self.nodes:
            for view in node.views:
                readers[view.buffer].add(node)
        for view in self.outputs:
            readers[view.buffer].add(None)
        return readers
