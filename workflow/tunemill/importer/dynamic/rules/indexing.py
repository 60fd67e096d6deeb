"""Reading by index tensors. An index into the padding is an error, as it is in PyTorch."""

from typing import Any

import torch

from tunemill.importer.dynamic import layouts
from tunemill.importer.dynamic.emitter import Padded
from tunemill.importer.dynamic.layouts import Axis
from tunemill.importer.dynamic.rules.registry import PaddedCall, pads
from tunemill.importer.dynamic.symbols import Unpaddable, names_in
from tunemill.importer.graph import aten


@pads(aten.embedding.default)
def embedding(call: PaddedCall, table: Padded, ids: Padded, *_: Any) -> Padded:
    call.args[1] = _checked(call, ids, table.layout[0])
    return call.result((*ids.layout, table.layout[1]))


@pads(aten.index_select.default)
def index_select(call: PaddedCall, x: Padded, dim: int, indices: Padded) -> Padded:
    if x.ndim == 0:
        raise Unpaddable("indexes a tensor that has no axes")
    call.args[2] = _checked(call, indices, x.layout[dim])
    return call.result(layouts.replaced(x.layout, dim, indices.layout[0] if indices.ndim else ()))


@pads(aten.gather.default)
def gather(call: PaddedCall, x: Padded, dim: int, indices: Padded) -> Padded:
    if x.ndim == 0 or indices.ndim == 0:
        raise Unpaddable("indexes a tensor that has no axes")
    others = (layouts.replaced(side.layout, dim) for side in (x, indices))
    for own, theirs in zip(*others, strict=True):
        if own != theirs:  # it reads only the start of this axis
            layouts.require_plain(own)
            layouts.require_plain(theirs)
            call.emitter.mix(own, theirs)
    call.args[2] = _checked(call, indices, x.layout[dim])
    return call.result(indices.layout)


@pads(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: PaddedCall, x: Padded, indices: list[Padded | None]) -> Padded:
    given = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    checked = list(indices)
    call.emitter.mixed |= names_in([x.arange_size])
    for axis, tensor in given.items():
        if tensor.dtype in (torch.bool, torch.uint8):
            raise Unpaddable("indexes with a mask")
        if x.layout[axis] != (tensor.arange_size,):
            call.emitter.mixed |= names_in([tensor.arange_size])
            checked[axis] = _checked(call, tensor, x.layout[axis], from_end=True)
    call.args[1] = checked
    # Adjacent indexed axes stay where they are; scattered ones go to the front.
    place = min(given) if max(given) - min(given) == len(given) - 1 else 0
    kept = [axis for position, axis in enumerate(x.layout) if position not in given]
    picked = layouts.broadcast(*(tensor.layout for tensor in given.values()))
    return call.result((*kept[:place], *picked, *kept[place:]))


@pads(aten.index_put.default)
def index_put(
    call: PaddedCall, x: Padded, indices: list[Any], values: Padded, accumulate: bool
) -> Padded:
    """Only `x[mask] = number`, which is elementwise."""
    mask = indices[0]
    if len(indices) > 1 or mask.dtype != torch.bool or any(values.layout):
        raise Unpaddable("writes at indices")
    layouts.broadcast(x.layout[: mask.ndim], mask.layout)
    return call.result(x.layout)


def _checked(call: PaddedCall, indices: Padded, axis: Axis, from_end: bool = False) -> Padded:
    emitter, emit = call.emitter, call.emitter.emit
    if not layouts.is_padded(axis):
        return emitter.with_safe_padding(indices, 0)
    layouts.require_plain(axis)
    size = emitter.true_size(layouts.length(axis))
    places = emitter.cast(emitter.with_safe_padding(indices, 0, always=True).node, torch.int64)
    if from_end:
        is_negative = emit(aten.lt.Scalar, places, 0)
        places = emit(aten.where.self, is_negative, emit(aten.add.Tensor, places, size), places)
    ends = emit(aten.lt.Scalar, places, 0), emit(aten.ge.Tensor, places, size)
    outside = emit(aten.any.default, emit(aten.logical_or.default, *ends))
    problem = f"an index lies outside an axis of size {layouts.length(axis)}"
    emitter.add(
        aten._assert_async.msg, (emit(aten.logical_not.default, outside), problem), {}, None
    )
    return Padded(places, indices.layout)
