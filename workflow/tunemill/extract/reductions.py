"""Rules for softmax, layer norm, sums and means, along any axes."""

from collections.abc import Callable, Iterable
from math import prod

from tunemill.extract import terms
from tunemill.extract.operators import OperatorCall, Rule, float32_only
from tunemill.extract.terms import Term, apply
from tunemill.extract.views import View, inverse
from tunemill.kernels.rows import Rows


def _add_rows(
    call: OperatorCall,
    axes: Iterable[int] | None,
    build: Callable[..., Term],
    *,
    reduced: bool = False,
) -> View:
    """`build` takes the row's length and a term for each argument."""
    x = call.view(0)
    rank, stored = len(x.shape), x.storage_order()
    chosen = set(range(rank)) if axes is None else {int(axis) % rank for axis in axes}
    along = [axis for axis in stored if axis in chosen]
    innermost = min((x.stride(axis) for axis in along if x.stride(axis)), default=0)
    inner = [axis for axis in stored if axis not in chosen and 0 < x.stride(axis) < innermost]
    outer = [axis for axis in stored if axis not in chosen and axis not in inner]
    views = [call.view(index).broadcast(x.shape) for index in range(len(call.args))]
    views = [view.group(outer, along, inner) for view in views]
    term = build(prod(x.shape[axis] for axis in along), *map(terms.read, views))
    order = outer + along + inner
    sizes = [1 if reduced and axis in chosen else x.shape[axis] for axis in order]
    out = call.graph.add(Rows, [], term, views[0].shape, sizes, purpose=call.name, reduced=reduced)
    return call.graph.reshape(out.permute(inverse(order)), call.shape)


def _softmax(call: OperatorCall) -> View:
    return _add_rows(call, [call.attrs.axis], lambda _, x: apply("softmax", x))


def _log_softmax(call: OperatorCall) -> View:
    def build(_: int, x: Term) -> Term:
        shifted = terms.centered(x)
        return apply("subtract", shifted, apply("log", apply("sum", apply("exp", shifted))))

    return _add_rows(call, [call.attrs.axis], build)


def _layer_norm(call: OperatorCall) -> View:
    def build(length: int, x: Term, gamma: Term, beta: Term) -> Term:
        deviation = apply("subtract", x, terms.mean(x, length))
        variance = terms.mean(apply("square", deviation), length)
        scale = apply("rsqrt", apply("add", variance, terms.number(call.attrs.epsilon)))
        out = apply("multiply", deviation, scale)
        out = apply("multiply", out, gamma) if call.attrs.scale else out
        return apply("add", out, beta) if call.attrs.center else out

    return _add_rows(call, call.attrs.axes, build)


def _sum(call: OperatorCall) -> View:
    return _add_rows(call, call.attrs.axis, lambda _, x: apply("sum", x), reduced=True)


def _mean(call: OperatorCall) -> View:
    return _add_rows(call, call.attrs.axis, lambda length, x: terms.mean(x, length), reduced=True)


RULES: dict[str, Rule] = {
    "softmax": float32_only(_softmax),
    "log_softmax": float32_only(_log_softmax),
    "layer_norm": float32_only(_layer_norm),
    "sum": float32_only(_sum),
    "mean": float32_only(_mean),
}
