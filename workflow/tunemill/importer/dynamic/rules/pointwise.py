"""Operators that treat each element by itself, and those that make a tensor from a size."""

from dataclasses import replace
from typing import Any

import torch

from tunemill.importer.dynamic.emitter import Padded
from tunemill.importer.dynamic.layouts import broadcast, length, require_fixed
from tunemill.importer.dynamic.rules.registry import PaddedCall, Results, pads
from tunemill.importer.dynamic.symbols import Unpaddable, is_symbolic, names_in
from tunemill.importer.graph import aten

_DIVISIONS = (aten.div, aten.remainder, aten.fmod)
_TAKE_A_SIZE = (
    *(aten.add, aten.sub, aten.mul, *_DIVISIONS),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
)


@pads(
    torch.Tag.pointwise,
    *(aten._to_copy.default, aten.copy.default, aten.detach.default, aten.empty_like.default),
    *(aten.gelu.default, aten.silu.default, aten.elu.default, aten.leaky_relu.default),
    *(aten.hardtanh.default, aten.hardsigmoid.default, aten.hardswish.default),
)
def pointwise(call: PaddedCall, *args: Any) -> Padded:
    if not isinstance(call.example, torch.Tensor):
        raise Unpaddable("has several results")
    family = call.target.overloadpacket
    if family in _TAKE_A_SIZE and is_symbolic(args[1]):
        call.args[1] = _number(call, args[1])
        call.target = family.Tensor_mode if "rounding_mode" in call.kwargs else family.Tensor
    elif family in _DIVISIONS and isinstance(args[1], Padded) and not call.dtype.is_floating_point:
        call.args[1] = call.emitter.with_safe_padding(args[1], 1)
    return call.result(broadcast(*(operand.layout for operand in call.operands)))


@pads(aten.alias.default, aten.clone.default)
def identity(call: PaddedCall, x: Padded) -> Padded:
    return replace(x, node=call.copy())


@pads(aten._native_batch_norm_legit_no_training.default)
def batch_norm(call: PaddedCall, x: Padded, *_: Any) -> Results:
    require_fixed(x.layout[1])
    return call.results(x.layout)


@pads(aten.full.default, aten.full_like.default)
def full(call: PaddedCall, model: Any, value: Any) -> Padded:
    is_like = isinstance(model, Padded)
    layout = model.layout if is_like else tuple(map(call.new_axis, range(len(model))))
    filling = call.emitter.true_size(value, call.dtype)
    return Padded(call.emitter.emit(aten.expand.default, filling, call.example.shape), layout)


@pads(aten.empty.memory_format)
def empty(call: PaddedCall, shape: list[Any]) -> Padded:
    return full(call, shape, 0)


@pads(aten.scalar_tensor.default)
def scalar(call: PaddedCall, value: Any) -> Padded:
    return full(call, [], value)


@pads(aten.arange.start_step)
def arange(call: PaddedCall, start: Any, end: Any, step: Any) -> Padded:
    axis = call.new_axis(0)
    if is_symbolic(start) and not is_symbolic(step):
        offsets = call.emitter.constant(torch.arange(len(call.example), dtype=call.dtype) * step)
        first = call.emitter.true_size(start, call.dtype)
        result = Padded(call.emitter.emit(aten.add.Tensor, offsets, first), (axis,))
    else:
        call.use_padded_sizes(1)
        result = call.result((axis,))
    if (start, step) == (0, 1) and len(axis) == 1:
        return replace(result, arange_size=length(axis))
    call.emitter.mix(axis)
    return result


def _number(call: PaddedCall, size: Any) -> Padded:
    """The size as a tensor, in a dtype that promotes as a Python number would."""
    if call.dtype.is_floating_point:
        if call.dtype.itemsize < 4:
            raise Unpaddable(f"would round the size {size} to half precision", names_in([size]))
        dtype = call.dtype
    else:
        dtype = torch.int64 if size.is_integer else torch.float64
    return Padded(call.emitter.true_size(size, dtype), ())
