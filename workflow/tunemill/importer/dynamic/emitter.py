"""Builds one static ATen graph, with the masks and true sizes that padded tensors need."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tunemill.bundle.dimensions import Formula, Sizes
from tunemill.importer.dynamic.layouts import Axis, Layout, dimensions_of, is_padded, length
from tunemill.importer.dynamic.symbols import formula, is_symbolic, names_in, substituted
from tunemill.importer.graph import AtenGraph, aten, fold
from tunemill.runtime.tensors import dtype_name


@dataclass(frozen=True)
class Padded:
    """A tensor of the static graph. Its padding may hold anything, NaN included."""

    node: Node
    layout: Layout
    arange_size: Any = None
    """`n` if the tensor is `arange(n)`. Indexing an axis of size `n` with it moves nothing."""
    zero_along: int | None = None
    """An axis along which its padding is known to be zero."""

    @property
    def dtype(self) -> torch.dtype:
        return self.node.meta["val"].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["val"].shape)

    @property
    def ndim(self) -> int:
        return len(self.layout)


class Emitter:
    def __init__(self, sizes: Sizes, split: str | None) -> None:
        self.sizes = sizes
        self.mixed: set[str] = set()
        """The dimensions along which an element depends on others, on its place or on the size."""
        self.scalars: list[tuple[Formula, str]] = []
        self.modules: Any = None
        """The module stack of the operator being rewritten."""
        self.graph = AtenGraph(inputs={}, outputs=[], updates={})
        self._split = split
        self._nodes = Graph()
        self._varying: set[Node] = set()
        self._made: dict[tuple[Any, ...], Node] = {}

    def finish(self, outputs: list[Node]) -> AtenGraph:
        self.graph.outputs = outputs
        fold(self.graph, list(self._nodes.nodes))
        return self.graph

    def input(self, example: torch.Tensor) -> Node:
        node = self._placeholder(example)
        self.graph.inputs[node] = len(self.graph.inputs)
        self._varying.add(node)
        return node

    def constant(self, value: Any, learned: bool = False) -> Node:
        node = self._placeholder(value)
        self.graph.constants[node] = value
        if learned:
            self.graph.learned.add(node)
        return node

    def add(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Node:
        node = self._nodes.create_node("call_function", target, tuple(args), kwargs)
        node.meta.update(val=example, nn_module_stack=self.modules)
        if self._varying.intersection(node.all_input_nodes):
            self._varying.add(node)
        return node

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds an operator that is not in the model, and infers its result's shape."""
        example = target(*map_arg(args, lambda node: like(node.meta["val"])), **kwargs)
        return self.add(target, args, kwargs, example)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        is_already = node.meta["val"].dtype == dtype
        return node if is_already else self.emit(aten._to_copy.default, node, dtype=dtype)

    def padded_size(self, size: Any) -> Any:
        return substituted(size, self.sizes)

    def true_size(self, size: Any, dtype: torch.dtype = torch.int64) -> Node:
        """A tensor of no axes. The runtime computes it, and passes it after the model's inputs."""
        if not is_symbolic(size):
            return self.constant(torch.tensor(size, dtype=dtype))
        self.mixed |= names_in([size])
        return self._scalar(size, dtype)

    def mix(self, *axes: Axis) -> None:
        self.mixed |= dimensions_of(axes)

    def valid_mask(self, layout: Layout, axes: Iterable[int]) -> Node | None:
        """Which places along these axes are not padding, shaped to broadcast."""
        flags = [
            self._below(layout[axis], place, trailing=len(layout) - 1 - axis % len(layout))
            for axis in axes
            for place, factor in enumerate(layout[axis])
            if is_symbolic(factor) and names_in([factor]) != {self._split}
        ]
        both = functools.partial(self.emit, aten.logical_and.default)
        return functools.reduce(both, flags) if flags else None

    def masked(self, x: Padded, axes: Iterable[int], fill: Any) -> Padded:
        """`x` with `fill` as its padding along these axes. Multiplying by a mask would keep NaN."""
        padded = [axis % x.ndim for axis in axes if is_padded(x.layout[axis])]
        self.mix(*(x.layout[axis] for axis in padded))
        if fill == 0:
            padded = [axis for axis in padded if axis != x.zero_along]
        return self._filled(x, padded, fill)

    def with_safe_padding(self, x: Padded, fill: int, always: bool = False) -> Padded:
        """Fills the padding of indices or divisors, which could fail a guard. A constant needs no
        filling, since the model itself would use those values at the padded size."""
        return self._filled(x, range(x.ndim), fill) if always or x.node in self._varying else x

    def _filled(self, x: Padded, axes: Iterable[int], fill: Any) -> Padded:
        if (flags := self.valid_mask(x.layout, axes)) is None:
            return x
        other = self.constant(torch.tensor(fill, dtype=x.dtype))
        return Padded(self.emit(aten.where.self, flags, x.node, other), x.layout)

    def _below(self, axis: Axis, place: int, trailing: int) -> Node:
        key = ("below", axis, place, trailing)
        if key not in self._made:
            sizes = [self.padded_size(factor) for factor in axis]
            coordinates = torch.arange(length(tuple(sizes))) // math.prod(sizes[place + 1 :])
            column = self.constant((coordinates % sizes[place]).reshape(-1, *[1] * trailing))
            self._made[key] = self.emit(aten.lt.Tensor, column, self._scalar(axis[place]))
        return self._made[key]

    def _scalar(self, size: Any, dtype: torch.dtype = torch.int64) -> Node:
        key = ("scalar", size, dtype)
        if key not in self._made:
            self.scalars.append((formula(size), dtype_name(dtype)))
            self._made[key] = self.input(torch.empty((), dtype=dtype, device="meta"))
        return self._made[key]

    def _placeholder(self, value: Any) -> Node:
        node = self._nodes.placeholder(f"value{len(self._nodes.nodes)}")
        node.meta["val"] = value
        return node


def like(tensor: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
    """A tensor without memory, which only carries a shape and a type."""
    return torch.empty(tensor.shape if shape is None else shape, dtype=tensor.dtype, device="meta")
