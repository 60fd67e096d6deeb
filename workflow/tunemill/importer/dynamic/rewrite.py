"""One static graph from a symbolic one: exact at its sizes, or right for any smaller call too."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from tunemill.bundle.dimensions import Formula, Sizes
from tunemill.errors import ModelError
from tunemill.importer.dynamic.emitter import Emitter, Padded, like
from tunemill.importer.dynamic.layouts import Layout, dimensions_of, plain_axis
from tunemill.importer.dynamic.rules import PaddedCall, rule_for
from tunemill.importer.dynamic.symbols import (
    SYMBOLIC,
    Symbols,
    Unpaddable,
    formula,
    is_symbolic,
    names_in,
    substituted,
)
from tunemill.importer.graph import AtenGraph, aten, describe, is_item, is_static

_KEEP_VALUES = {aten.view.default, aten.unsqueeze.default, aten.expand.default, aten.alias.default}
_ON_SIZES = {aten._assert_scalar.default, aten.sym_constrain_range_for_size.default}


class Rewriter:
    def __init__(
        self,
        source: AtenGraph,
        symbols: Symbols,
        sizes: Sizes,
        padded: Collection[str],
        split: str | None = None,
    ) -> None:
        """`split` is padded too, but with copies of true rows, and so it gets no masks."""
        self.source = source
        self.symbols = symbols
        self.padded = {*padded, *filter(None, [split])}
        self.fixed = {name: size for name, size in sizes.items() if name not in self.padded}
        self.emitter = Emitter(sizes, split)
        self.values: dict[Node, Any] = {}

    def run(self) -> AtenGraph:
        """Raises `Unpaddable`, with the operator and the dimensions that it rules out."""
        emitter = self.emitter
        for node in self.source.inputs:
            self.values[node] = self._plain(emitter.input(self._example(node)), node.meta["val"])
        for node, value in self.source.constants.items():
            constant = emitter.constant(value, learned=node in self.source.learned)
            self.values[node] = self._plain(constant, value)
        for node in self.source.operations:
            emitter.modules = node.meta.get("nn_module_stack")
            try:
                self.values[node] = self._rewritten(node)
            except Unpaddable as error:
                blamed = error.dimensions or self._dimensions_of(node) or self.padded
                operator = describe(node.args[0] if is_item(node) else node)
                raise Unpaddable(f"{operator} {error}", blamed) from None

        outputs = [self.values[node] for node in self.source.outputs]
        emitter.mixed |= names_in(output.arange_size for output in outputs)
        return emitter.finish([output.node for output in outputs])

    def output_layouts(self) -> tuple[tuple[tuple[Formula, ...], ...], ...]:
        """After `run`, as `Capacity.outputs` holds them."""
        layouts = [self.values[node].layout for node in self.source.outputs] if self.padded else []
        return tuple(tuple(tuple(map(formula, axis)) for axis in layout) for layout in layouts)

    def _rewritten(self, node: Node) -> Any:
        example = node.meta.get("val")
        is_number = isinstance(example, (*SYMBOLIC, int, float))
        if is_number and not self.symbols.depends_on_data(example):
            return self._size(example)
        if self.padded and any(map(self.symbols.depends_on_data, tree_leaves(example))):
            raise Unpaddable("has a result whose size depends on the data")
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target in _ON_SIZES and not isinstance(args[0], Padded):
            return None  # `Symbols.check_assumptions` has tried it at every size
        if is_item(node) and isinstance(args[0], list):
            if args[0][args[1]] is None:
                raise Unpaddable("has a further result in use")
            return args[0][args[1]]
        if node.target is aten.as_strided.default and not is_static(node.args[0].meta["val"]):
            if _moves_nothing(node):
                return args[0]
            reason = f"{describe(node)} reads raw storage, which dynamic dimensions do not allow"
            raise ModelError("fail_import", reason)

        shapes = [self._shape(each) for each in tree_leaves(example) if torch.is_tensor(each)]
        call = PaddedCall(
            self.emitter, node.target, list(args), dict(kwargs), self._example(node), shapes
        )
        if not self._dimensions_of(node):
            return self._plain(call.copy(), example)
        if (rule := rule_for(node.target)) is None:
            raise Unpaddable("is not known to be safe on padded tensors")
        return self._track(node, call, rule(call, *call.complete_arguments()))

    def _track(self, node: Node, call: PaddedCall, result: Any) -> Any:
        """Notes the dimensions that the operator mixes, along which calls cannot be split."""
        tensors = [each for each in tree_leaves(result) if isinstance(each, Padded)]
        for tensor in tensors:
            factors = [factor for axis in tensor.layout for factor in axis if is_symbolic(factor)]
            self.emitter.mixed |= names_in(
                factor for factor in factors if not factor.is_Symbol or factors.count(factor) > 1
            )
        adds_zero = node.target is aten.add.Tensor and call.args[1] == 0
        if node.target in _KEEP_VALUES or adds_zero:
            return replace(result, arange_size=call.args[0].arange_size)
        if node.target is not aten.index.Tensor:  # whose rule looks at `arange_size` itself
            self.emitter.mixed |= names_in(operand.arange_size for operand in call.operands)
        return result

    def _dimensions_of(self, node: Node) -> set[str]:
        if not self.padded:
            return set()
        values = tree_leaves([self.values[read] for read in node.all_input_nodes])
        layouts = [value.layout for value in values if isinstance(value, Padded)]
        return names_in(values).union(*map(dimensions_of, layouts))

    def _plain(self, node: Node, example: Any) -> Padded:
        """With its true elements first on each axis. Without padding, no layout is needed."""
        has_layout = self.padded and isinstance(example, torch.Tensor)
        layout: Layout = tuple(map(plain_axis, self._shape(example))) if has_layout else ()
        return Padded(node, layout)

    def _size(self, size: Any) -> Any:
        return substituted(self.symbols.expression(size), self.fixed)

    def _shape(self, example: torch.Tensor) -> tuple[Any, ...]:
        return tuple(map(self._size, example.shape))

    def _example(self, node: Node) -> Any:
        """What the operator gives at the graph's sizes."""

        def sized(value: Any) -> Any:
            if is_static(value) or not torch.is_tensor(value):
                return value
            if self.symbols.depends_on_data(value):
                return value
            return like(value, [self.emitter.padded_size(size) for size in self._shape(value)])

        return tree_map(sized, node.meta.get("val"))


def _moves_nothing(strided: Node) -> bool:
    """Whether `as_strided` changes only the strides of axes of size one, as in global pooling."""

    def placement(tensor: torch.Tensor) -> list[str]:
        axes = zip(map(str, tensor.shape), map(str, tensor.stride()), strict=True)
        steps = [size if size == "1" else f"{size} by {stride}" for size, stride in axes]
        return [*steps, str(tensor.storage_offset())]

    return placement(strided.meta["val"]) == placement(strided.args[0].meta["val"])
