"""One static graph from a symbolic one: exact at its sizes, or right for any smaller call too."""

from collections.abc import Collection
from dataclasses import dataclass, replace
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


class Refusal(Exception):
    """An operator rules out padding along some dimensions."""

    def __init__(self, node: Node, reason: str, dimensions: set[str]) -> None:
        super().__init__(f"{describe(node)} {reason}")
        self.dimensions = dimensions


@dataclass(frozen=True)
class Rewritten:
    graph: AtenGraph
    scalars: tuple[tuple[Formula, str], ...]
    outputs: tuple[tuple[tuple[Formula, ...], ...], ...]
    """The outputs' layouts. Empty where nothing is padded."""
    mixed: frozenset[str]


def rewrite(
    source: AtenGraph,
    symbols: Symbols,
    sizes: Sizes,
    padded: Collection[str],
    split: str | None = None,
) -> Rewritten:
    """`split` is padded too, but with copies of true rows, and so it gets no masks."""
    return _Rewriter(source, symbols, sizes, {*padded, *filter(None, [split])}, split).run()


class _Rewriter:
    def __init__(
        self, source: AtenGraph, symbols: Symbols, sizes: Sizes, padded: set[str], split: str | None
    ) -> None:
        self.source = source
        self.symbols = symbols
        self.padded = padded
        self.fixed = {name: size for name, size in sizes.items() if name not in padded}
        self.emitter = Emitter(sizes, split)
        self.values: dict[Node, Any] = {}

    def run(self) -> Rewritten:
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
                raise Refusal(node, str(error), blamed) from None

        outputs = [self.values[node] for node in self.source.outputs]
        emitter.mixed |= names_in(output.counts for output in outputs)
        layouts = tuple(
            tuple(tuple(map(formula, axis)) for axis in output.layout) for output in outputs
        )
        return Rewritten(
            emitter.finish([output.node for output in outputs]),
            tuple(emitter.scalars),
            layouts if self.padded else (),
            frozenset(emitter.mixed),
        )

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
            return self._item(node, *args)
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

    def _item(self, node: Node, results: list[Any], index: int) -> Padded:
        if results[index] is None:
            raise Refusal(node.args[0], "has a further result in use", self._dimensions_of(node))
        return results[index]

    def _track(self, node: Node, call: PaddedCall, result: Any) -> Any:
        """Note what the result means for cutting a call into pieces."""
        tensors = [each for each in tree_leaves(result) if isinstance(each, Padded)]
        for tensor in tensors:
            factors = [factor for axis in tensor.layout for factor in axis if is_symbolic(factor)]
            self.emitter.mixed |= names_in(
                factor for factor in factors if not factor.is_Symbol or factors.count(factor) > 1
            )
        adds_zero = node.target is aten.add.Tensor and call.args[1] == 0
        if node.target in _KEEP_VALUES or adds_zero:
            return replace(result, counts=call.args[0].counts)
        if node.target is not aten.index.Tensor:  # whose rule looks at `counts` itself
            self.emitter.mixed |= names_in(operand.counts for operand in call.operands)
        return result

    def _dimensions_of(self, node: Node) -> set[str]:
        if not self.padded:
            return set()
        values = tree_leaves([self.values[read] for read in node.all_input_nodes])
        layouts = [value.layout for value in values if isinstance(value, Padded)]
        return names_in(values).union(*map(dimensions_of, layouts))

    def _plain(self, node: Node, example: Any) -> Padded:
        """Only tensors have a layout, and nothing needs one where nothing is padded."""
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
    """As in PyTorch's global pooling, which changes only the strides of axes of size one."""

    def placement(tensor: torch.Tensor) -> list[str]:
        axes = zip(map(str, tensor.shape), map(str, tensor.stride()), strict=True)
        steps = [size if size == "1" else f"{size} by {stride}" for size, stride in axes]
        return [*steps, str(tensor.storage_offset())]

    return placement(strided.meta["val"]) == placement(strided.args[0].meta["val"])
