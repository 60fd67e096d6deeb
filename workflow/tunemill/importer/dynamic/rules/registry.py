"""The table of padding rules.

A rule takes a `PaddedCall`, then the operator's positional arguments: tensors as `Padded`, and
numbers that depend on a padded dimension as SymPy expressions. It emits operators that compute the
result's true elements whatever the operands' padding holds, or it raises `Unpaddable`.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from tunemill.importer.dynamic.emitter import Emitter, Padded
from tunemill.importer.dynamic.layouts import Axis, Layout, plain_axis
from tunemill.importer.dynamic.symbols import Unpaddable, is_symbolic

Results = list[Padded | None]
Rule = Callable[..., Any]
Function = TypeVar("Function", bound=Rule)


@dataclass
class PaddedCall:
    emitter: Emitter
    target: Any
    args: list[Any]
    """A rule may replace some before it calls `result`."""
    kwargs: dict[str, Any]
    example: Any
    """The result at the padded sizes."""
    shapes: list[tuple[Any, ...]]
    """The true shape of each result."""

    def __post_init__(self) -> None:
        leaves = tree_leaves((self.args, self.kwargs))
        self.operands = [leaf for leaf in leaves if isinstance(leaf, Padded)]

    @property
    def dtype(self) -> torch.dtype:
        return tree_leaves(self.example)[0].dtype

    def complete_arguments(self) -> list[Any]:
        """Makes `args` hold every positional argument, given or not."""
        for argument in self.target._schema.arguments[len(self.args) :]:
            if not argument.kwarg_only:
                self.args.append(self.kwargs.pop(argument.name, argument.default_value))
        return list(self.args)

    def new_axis(self, axis: int) -> Axis:
        """An axis of the result along which the true elements come first."""
        return plain_axis(self.shapes[0][axis])

    def use_padded_sizes(self, *positions: int) -> None:
        """For arguments that only say how large the result is."""
        for position in positions:
            self.args[position] = map_aggregate(self.args[position], self.emitter.padded_size)

    def copy(self) -> Node:
        def lowered(argument: Any) -> Any:
            if is_symbolic(argument):
                raise Unpaddable(f"takes the size {argument} as a number")
            return argument.node if isinstance(argument, Padded) else argument

        args, kwargs = map_aggregate((self.args, self.kwargs), lowered)
        return self.emitter.add(self.target, args, dict(kwargs), self.example)

    def result(self, layout: Layout) -> Padded:
        """Emits the operator itself, on `args` as they now are."""
        return Padded(self.copy(), layout)

    def results(self, *layouts: Layout) -> Results:
        """Likewise, for an operator with several results. Those without a layout must be unused."""
        node = self.copy()
        items: Results = [None] * len(self.example)
        for index, layout in enumerate(layouts):
            item = self.emitter.add(operator.getitem, (node, index), {}, self.example[index])
            items[index] = Padded(item, layout)
        return items


_RULES: dict[Any, Rule] = {}


def pads(*operators: OpOverload | torch.Tag) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def rule_for(target: Any) -> Rule | None:
    tags = target.tags if isinstance(target, OpOverload) else ()
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return _RULES.get(target, _RULES[torch.Tag.pointwise] if is_pointwise else None)
