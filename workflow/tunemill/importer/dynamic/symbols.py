"""The sizes in a program that was exported with symbolic dimensions."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.fx import Node

from tunemill.bundle.dimensions import (
    Dimension,
    Formula,
    Sizes,
    combinations,
    describe_sizes,
    evaluate,
)
from tunemill.errors import ModelError
from tunemill.importer.graph import AtenGraph, aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_MOST_SIZES_CHECKED = 2**20
_OPERATIONS = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "ToFloat": "float", "TruncToInt": "trunc"},
    **{"Pow": "pow", "FloatPow": "pow", "PowByNatural": "pow"},
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "And": "min", "Or": "max"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"GreaterThan": "ge", "StrictGreaterThan": "gt"},
}


class Unpaddable(Exception):
    """Padding would, or might, change an operator's answer. The message says why."""

    def __init__(self, reason: str, dimensions: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.dimensions = set(dimensions)
        """The dimensions that cannot be padded. A rule leaves it empty for all the operands'."""


class Symbols:
    """Gives PyTorch's symbols the dimensions' names."""

    def __init__(self, graph: AtenGraph, dimensions: Iterable[Dimension]) -> None:
        self.dimensions = {dimension.name: dimension for dimension in dimensions}
        inputs = list(graph.inputs)
        self._renamed = {}
        for name, dimension in self.dimensions.items():
            for position, axis in dimension.axes:
                size = inputs[position].meta["val"].shape[axis]
                if not (isinstance(size, torch.SymInt) and size.node.expr.is_Symbol):
                    reason = f"the model ties {name} to {size}; remove it from `dynamic`"
                    raise ModelError("fail_import", reason)
                self._renamed[size.node.expr] = symbol(name)
        self._named = functools.cache(lambda expression: expression.xreplace(self._renamed))

    def expression(self, value: Any) -> Any:
        """A plain number as it is, and a symbolic one as SymPy's."""
        return self._named(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def depends_on_data(self, value: Any) -> bool:
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        return not names_in(map(self.expression, sizes)) <= self.dimensions.keys()

    def check_assumptions(self, graph: AtenGraph) -> None:
        """Tracing followed one path through the model's code. All sizes must take that path."""
        conditions = (
            node.args[0].meta["val"]
            for node in graph.operations
            if node.target is aten._assert_scalar.default and isinstance(node.args[0], Node)
        )
        known = (self.expression(each) for each in conditions if not self.depends_on_data(each))
        for condition in dict.fromkeys(known):
            if fault := self._counterexample(condition):
                raise ModelError(
                    "fail_import",
                    f"the model's traced code is right only where {condition}, {fault}; "
                    "narrow the range in `dynamic`",
                )

    def _counterexample(self, condition: Any) -> str | None:
        involved = (self.dimensions[name] for name in sorted(names_in([condition])))
        ranges = {each.name: range(each.min, each.max + 1) for each in involved}
        if math.prod(map(len, ranges.values())) > _MOST_SIZES_CHECKED:
            return "and there are too many sizes to check that"
        try:
            test = formula(condition)
        except Unpaddable:
            return "which cannot be checked"
        broken = next((sizes for sizes in combinations(ranges) if not evaluate(test, sizes)), None)
        return None if broken is None else f"which is not so at {describe_sizes(broken)}"


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, sympy.Basic)


def names_in(expressions: Iterable[Any]) -> set[str]:
    return {free.name for each in expressions if is_symbolic(each) for free in each.free_symbols}


def substituted(expression: Any, sizes: Sizes) -> Any:
    """A plain number once no symbol is left."""
    return _substituted(expression, tuple(sizes.items())) if is_symbolic(expression) else expression


@functools.lru_cache(maxsize=4096, typed=True)
def _substituted(expression: Any, sizes: tuple[tuple[str, int], ...]) -> Any:
    result = expression.xreplace({symbol(name): sympy.Integer(size) for name, size in sizes})
    return result if result.free_symbols else formula(result)


def formula(expression: Any) -> Formula:
    """The form in which the runtime, which has no SymPy, evaluates it."""
    if not is_symbolic(expression):
        return expression
    if expression.is_Symbol:
        return expression.name
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if (operation := _OPERATIONS.get(type(expression).__name__)) is None:
        raise Unpaddable(f"needs the value of {expression}")
    return [operation, *map(formula, expression.args)]
