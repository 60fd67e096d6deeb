"""Products and attention. Both sides of a contraction are zeroed, since zero times NaN is NaN."""

import math

import torch

from tunemill.importer.dynamic import layouts
from tunemill.importer.dynamic.emitter import Padded
from tunemill.importer.dynamic.layouts import Layout
from tunemill.importer.dynamic.rules.registry import PaddedCall, pads
from tunemill.importer.dynamic.symbols import Unpaddable
from tunemill.importer.graph import aten


def _contract(call: PaddedCall, first: int, first_axis: int, second: int, second_axis: int) -> None:
    """`first` and `second` are positions among the arguments."""
    layouts.common(call.args[first].layout[first_axis], call.args[second].layout[second_axis])
    for position, axis in ((first, first_axis), (second, second_axis)):
        call.args[position] = call.emitter.masked(call.args[position], [axis], 0)


def _with_bias(layout: Layout, bias: Padded | None) -> Layout:
    return layout if bias is None else layouts.broadcast(layout, bias.layout)


@pads(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(call: PaddedCall, x: Padded, y: Padded) -> Padded:
    _contract(call, 0, -1, 1, -2 if y.ndim > 1 else -1)
    rows, columns = x.layout[-2:-1], y.layout[-1:] if y.ndim > 1 else ()
    return call.result((*layouts.broadcast(x.layout[:-2], y.layout[:-2]), *rows, *columns))


@pads(aten.linear.default)
def linear(call: PaddedCall, x: Padded, weight: Padded, bias: Padded | None) -> Padded:
    _contract(call, 0, -1, 1, -1)
    return call.result(_with_bias((*x.layout[:-1], *weight.layout[:-1]), bias))


@pads(aten.addmm.default)
def addmm(call: PaddedCall, bias: Padded, x: Padded, y: Padded) -> Padded:
    _contract(call, 1, -1, 2, 0)
    return call.result(_with_bias((x.layout[0], y.layout[1]), bias))


@pads(aten.scaled_dot_product_attention.default)
def attention(
    call: PaddedCall,
    query: Padded,
    key: Padded,
    value: Padded,
    mask: Padded | None,
    dropout: float,
    is_causal: bool,
) -> Padded:
    """Padded keys are hidden whether or not the model has a mask of its own."""
    layouts.require_fixed(query.layout[-1], key.layout[-1])
    queries, keys = query.layout[-2], layouts.common(key.layout[-2], value.layout[-2])
    sides = [side.layout[:-2] for side in (key, value)]
    if call.kwargs.get("enable_gqa"):
        layouts.require_fixed(query.layout[-3], *(side[-1] for side in sides))
        sides = [layouts.replaced(side, -1, ()) for side in sides]
    heads = layouts.broadcast(query.layout[:-2], *sides)
    _with_bias((*heads, queries, keys), mask)

    call.args[1:3] = [call.emitter.masked(side, [-2], 0) for side in (key, value)]
    if is_causal:
        layouts.require_plain(queries)
        call.emitter.mix(queries)
        if layouts.is_padded(keys) and keys != queries:
            raise Unpaddable("is causal over a dynamic number of keys that is not that of queries")
    elif (visible := call.emitter.valid_mask((keys,), [0])) is not None:
        row = Padded(call.emitter.emit(aten.unsqueeze.default, visible, 0), ((), keys))
        call.args[3] = row if mask is None else _narrowed(call, mask, row)
    return call.result((*heads, queries, value.layout[-1]))


def _narrowed(call: PaddedCall, mask: Padded, visible: Padded) -> Padded:
    emitter = call.emitter
    if mask.dtype == torch.bool:
        node = emitter.emit(aten.logical_and.default, visible.node, mask.node)
    else:
        hidden = emitter.constant(torch.tensor(-math.inf, dtype=mask.dtype))
        node = emitter.emit(aten.where.self, visible.node, mask.node, hidden)
    return Padded(node, layouts.broadcast(visible.layout, mask.layout))
