"""Rules for elementwise operators. Each starts as a kernel of its own, which fusion absorbs."""

import math
from collections.abc import Callable, Sequence

from tvm.ir import GenericConst

from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph
from tunemill.extract.operators import OperatorCall, Rule
from tunemill.extract.terms import Term
from tunemill.extract.views import View, inverse
from tunemill.kernels.expression import OPERATORS
from tunemill.kernels.pointwise import Pointwise

_EXACT_ON_INTEGERS = (
    *("add", "subtract", "multiply", "where", "equal"),
    *("less", "less_equal", "greater", "greater_equal"),
)


def add_elementwise(graph: KernelGraph, term: Term, shape: Sequence[int]) -> View:
    """The output is stored in the order of the main operand, and only where it varies."""
    views = {view: view.broadcast(shape) for view in term.views}
    varying = [
        size if any(stride for view in views.values() for _, stride in view.axes[axis]) else 1
        for axis, size in enumerate(shape)
    ]
    for old, view in views.items():
        axes = tuple(
            axis if size > 1 else () for axis, size in zip(view.axes, varying, strict=True)
        )
        views[old] = View(view.buffer, view.offset, axes)

    sizes, order = varying, list(range(len(shape)))
    if moving := [view for view in views.values() if not view.is_constant]:
        newest = graph.nodes[-1].outputs if graph.nodes else []
        main = max(
            moving, key=lambda v: (v.footprint, v.footprint == v.buffer.size, v.buffer in newest)
        )
        # One axis for each of its modes, where the other operands can be split alike.
        fine = [size for size, _ in main.modes]
        split = {old: new for old, view in views.items() if (new := view.reshape(fine))}
        if len(split) == len(views):
            views, sizes, main = split, fine, main.reshape(fine) or main
        if main.footprint == math.prod(sizes):
            order = main.storage_order()
        else:
            order = list(range(len(sizes)))
    stored = term.substitute({old: terms.read(view.permute(order)) for old, view in views.items()})
    out = graph.add(Pointwise, [], stored, [sizes[axis] for axis in order])
    return graph.reshape(out.permute(inverse(order)), varying).broadcast(shape)


def _operand(call: OperatorCall, index: int) -> Term:
    argument = call.args[index]
    if isinstance(argument, GenericConst) and not argument.ty.shape.values:
        return terms.number(argument.value.numpy().item(), str(argument.ty.dtype))
    return terms.read(call.view(index))


def _rule(make: Callable[[OperatorCall], Term | None]) -> Rule:
    def rule(call: OperatorCall) -> View | None:
        term = make(call)
        return None if term is None else add_elementwise(call.graph, term, call.shape)

    return rule


def _operator(call: OperatorCall) -> Term | None:
    args = tuple(_operand(call, index) for index in range(len(call.args)))
    dtype = args[-1].dtype
    if call.name.startswith("logical"):
        known = dtype == "bool"
    elif call.name == "where":
        known = args[0].dtype == "bool"
    else:
        known = dtype in ("float32", "float64") or (
            "int" in dtype and call.name in _EXACT_ON_INTEGERS
        )
    return Term(call.name, call.dtype, args) if known else None


def _clip(call: OperatorCall) -> Term | None:
    if call.dtype != "float32":
        return None
    term = _operand(call, 0)
    for op, bound in zip(("at_least", "at_most"), call.args[1:], strict=True):
        if math.isfinite(bound.value):
            term = terms.apply(op, term, terms.number(bound.value))
    return term


def _cast(call: OperatorCall) -> View:
    source = _operand(call, 0)
    if source.view and source.dtype == call.dtype:
        return source.view
    return add_elementwise(call.graph, Term("cast", call.dtype, (source,)), call.shape)


RULES: dict[str, Rule] = dict.fromkeys(OPERATORS, _rule(_operator)) | {
    "clip": _rule(_clip),
    "astype": _cast,
}
