"""Operators that move elements. A negative index counts from the true end, not the padded one."""

import itertools
from typing import Any

import torch
from torch.fx import Node

from tunemill.importer.dynamic import layouts
from tunemill.importer.dynamic.emitter import Padded
from tunemill.importer.dynamic.layouts import is_padded, length, replaced
from tunemill.importer.dynamic.rules.registry import PaddedCall, Results, pads
from tunemill.importer.dynamic.symbols import Unpaddable, is_symbolic
from tunemill.importer.graph import aten

_TO_THE_END = 2**62


@pads(aten.view.default, aten.unsqueeze.default, aten.squeeze.dims, aten.squeeze.dim)
def reshape(call: PaddedCall, x: Padded, shape_or_axes: Any) -> Padded:
    layout = layouts.reshaped(x.layout, call.shapes[0])
    if layout == x.layout:
        return x
    return Padded(call.emitter.emit(aten.view.default, x.node, call.example.shape), layout)


@pads(aten.permute.default)
def permute(call: PaddedCall, x: Padded, order: list[int]) -> Padded:
    return call.result(tuple(x.layout[axis] for axis in order))


@pads(aten.expand.default)
def expand(call: PaddedCall, x: Padded, shape: list[Any]) -> Padded:
    call.use_padded_sizes(1)
    own = ((),) * (len(shape) - x.ndim) + x.layout
    return call.result(tuple(axis or call.new_axis(place) for place, axis in enumerate(own)))


@pads(aten.repeat.default)
def repeat(call: PaddedCall, x: Padded, counts: list[Any]) -> Padded:
    call.use_padded_sizes(1)
    own = ((),) * (len(counts) - x.ndim) + x.layout
    pairs = zip(map(layouts.plain_axis, counts), own, strict=True)
    return call.result(tuple(layouts.joined(outer + inner) for outer, inner in pairs))


@pads(aten.slice.Tensor)
def slice_(call: PaddedCall, x: Padded, dim: int, start: Any, end: Any, step: Any) -> Padded:
    axis, start = x.layout[dim], start or 0
    if (start, step) == (0, 1) and call.shapes[0][dim] == length(axis):
        return x
    layouts.require_plain(axis)
    if is_symbolic(step):
        raise Unpaddable("takes steps of a dynamic size")
    layout = replaced(x.layout, dim, call.new_axis(dim))
    call.emitter.mix(axis, layout[dim])
    if _counts_from_start(start, axis):
        call.use_padded_sizes(3)
        return call.result(layout)
    offsets = torch.arange(call.example.shape[dim]) * step
    return Padded(_read_from(call, x, dim, start, offsets), layout)


@pads(aten.select.int)
def select(call: PaddedCall, x: Padded, dim: int, index: Any) -> Padded:
    layouts.require_plain(x.layout[dim])
    call.emitter.mix(x.layout[dim])
    layout = replaced(x.layout, dim)
    if _counts_from_start(index, x.layout[dim]):
        return call.result(layout)
    picked = _read_from(call, x, dim, index, torch.arange(1))
    return Padded(call.emitter.emit(aten.view.default, picked, call.example.shape), layout)


@pads(aten.flip.default)
def flip(call: PaddedCall, x: Padded, dims: list[int]) -> Padded:
    for dim in dims:
        layouts.require_plain(x.layout[dim])
        x = Padded(_read_from(call, x, dim, -1, -torch.arange(x.shape[dim])), x.layout)
    return x


@pads(aten.split_with_sizes.default)
def split(call: PaddedCall, x: Padded, sizes: list[Any], dim: int) -> Results:
    layouts.require_fixed(x.layout[dim])
    return call.results(*(replaced(x.layout, dim, layouts.plain_axis(size)) for size in sizes))


@pads(aten.cat.default)
def cat(call: PaddedCall, parts: list[Padded], dim: int) -> Padded:
    emitter = call.emitter
    call.args[0] = parts = [part for part in parts if all(part.shape)]
    if len(parts) == 1:
        return Padded(emitter.cast(parts[0].node, call.dtype), parts[0].layout)
    axes = [part.layout[dim] for part in parts]
    others = zip(*(replaced(part.layout, dim, ()) for part in parts), strict=True)
    layout = replaced(tuple(layouts.common(*each) for each in others), dim, call.new_axis(dim))
    for axis in axes:
        layouts.require_plain(axis)
    emitter.mix(*axes)
    whole = call.result(layout)
    if not any(map(is_padded, axes[:-1])):
        return whole
    # Close the gaps: a place past the true end of a part also skips that part's padding.
    places = positions = emitter.constant(torch.arange(whole.shape[dim]))
    for axis, end in zip(axes[:-1], itertools.accumulate(map(length, axes)), strict=False):
        gap = emitter.true_size(emitter.padded_size(length(axis)) - length(axis))
        is_past = emitter.emit(aten.ge.Tensor, places, emitter.true_size(end))
        skipped = emitter.emit(aten.mul.Tensor, emitter.cast(is_past, torch.int64), gap)
        positions = emitter.emit(aten.add.Tensor, positions, skipped)
    return Padded(_read(call, whole, dim, positions), layout)


@pads(aten.constant_pad_nd.default)
def pad(call: PaddedCall, x: Padded, widths: list[Any], fill: Any) -> Padded:
    layout = x.layout
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), start=1):
        if any(map(is_symbolic, (before, after, fill))):
            raise Unpaddable("pads by an amount that depends on a dynamic size")
        if before or after:
            layouts.require_plain(x.layout[-back])
            call.args[0] = call.emitter.masked(call.args[0], [-back], fill)
            layout = replaced(layout, -back, call.new_axis(-back))
    return call.result(layout)


@pads(aten.slice_scatter.default)
def slice_scatter(
    call: PaddedCall, x: Padded, source: Padded, dim: int, start: Any, end: Any, step: int
) -> Padded:
    axis, start, end = x.layout[dim], start or 0, _TO_THE_END if end is None else end
    if source.layout == x.layout and (start, step) == (0, 1):
        return Padded(call.emitter.cast(source.node, call.dtype), x.layout)
    if not (_counts_from_start(start, axis) and _counts_from_start(end, axis)):
        raise Unpaddable("writes at a place that depends on a dynamic size")
    layouts.require_plain(axis)
    layouts.require_plain(source.layout[dim])
    call.emitter.mix(axis)
    return call.result(layouts.broadcast(x.layout, replaced(source.layout, dim, ())))


@pads(aten.select_scatter.default)
def select_scatter(call: PaddedCall, x: Padded, source: Padded, dim: int, index: Any) -> Padded:
    if not _counts_from_start(index, x.layout[dim]):
        raise Unpaddable("writes at a place that depends on a dynamic size")
    layouts.require_plain(x.layout[dim])
    layouts.broadcast(replaced(x.layout, dim), source.layout)
    call.emitter.mix(x.layout[dim])
    return call.result(x.layout)


def _counts_from_start(index: Any, axis: layouts.Axis) -> bool:
    """Whether the index names the same place at any size."""
    return not is_symbolic(index) and (index >= 0 or not is_padded(axis))


def _read_from(call: PaddedCall, x: Padded, dim: int, start: Any, offsets: torch.Tensor) -> Node:
    """The elements at `offsets` from `start`, which counts from the true end if it is negative."""
    emit, size = call.emitter.emit, length(x.layout[dim])
    first, wrapped = call.emitter.true_size(start), call.emitter.true_size(start + size)
    first = emit(aten.where.self, emit(aten.lt.Scalar, first, 0), wrapped, first)
    first = emit(aten.clamp.default, first, 0, None)
    return _read(call, x, dim, emit(aten.add.Tensor, call.emitter.constant(offsets), first))


def _read(call: PaddedCall, x: Padded, dim: int, positions: Node) -> Node:
    inside = call.emitter.emit(aten.clamp.default, positions, 0, x.shape[dim] - 1)
    return call.emitter.emit(aten.index_select.default, x.node, dim, inside)
