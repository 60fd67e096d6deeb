"""Relax operators whose definition in TVM 0.27 differs from PyTorch's.

Its `max` and `min` drop NaN, its max pooling starts from the lowest finite number, and it
simplifies `x + 0`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm.ir import GenericConst

TVM_ERRORS = (RuntimeError, ValueError, TypeError)
"""What TVM reports its faults as."""


def extreme_reducer(largest: bool) -> Callable[..., Any]:
    """The maximum or minimum of floating-point numbers, which is NaN if any of them is."""

    def combine(best: Any, value: Any) -> Any:
        better = value > best if largest else value < best
        return tirx.Select(tirx.any(better, tirx.isnan(value)), value, best)

    start = -math.inf if largest else math.inf
    return te.comm_reducer(combine, lambda dtype: tirx.const(start, dtype))


def _clamped(x: te.Tensor, low: float, high: float) -> te.Tensor:
    def element(*index: Any) -> Any:
        value = x(*index)
        if low > -math.inf:
            value = tirx.Select(x(*index) < low, tirx.const(low, x.dtype), value)
        if high < math.inf:
            value = tirx.Select(x(*index) > high, tirx.const(high, x.dtype), value)
        return value

    return te.compute(x.shape, element, name="clamped")


def _relu(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return blocks.call_te(
        lambda x: _clamped(x, 0, math.inf), call.args[0], primfunc_name_hint="relu"
    )


def _clip(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    low, high = (bound.value for bound in call.args[1:])
    return blocks.call_te(lambda x: _clamped(x, low, high), call.args[0], primfunc_name_hint="clip")


def _max_pool2d(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attributes = call.attrs
    axes = [attributes.layout.index(letter) for letter in "HW"]

    def definition(x: te.Tensor) -> te.Tensor:
        floating = "float" in str(x.dtype)
        lowest = tirx.const(-math.inf, x.dtype) if floating else tirx.min_value(x.dtype)
        reducer = extreme_reducer(largest=True) if floating else te.max
        taps = [te.reduce_axis((0, tirx.IntImm("int64", size))) for size in attributes.pool_size]

        def element(*index: Any) -> Any:
            source, inside = list(index), []
            for i, axis in enumerate(axes):
                start = index[axis] * attributes.strides[i] - attributes.padding[i]
                source[axis] = start + taps[i] * attributes.dilation[i]
                inside += [source[axis] >= 0, source[axis] < x.shape[axis]]
            return reducer(tirx.if_then_else(tirx.all(*inside), x(*source), lowest), axis=taps)

        return te.compute(call.ty.shape.values, element, name="pool_max")

    return blocks.call_te(definition, call.args[0], primfunc_name_hint="max_pool2d")


def _binary(blocks: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM inlines a constant operand and simplifies at once. Where that is wrong, pass it in."""
    if not any(_is_simplified_wrongly(call, operand) for operand in call.args):
        return call.op.get_attr("FLegalize")(blocks, call)
    return blocks.call_te(getattr(topi, call.op.name.removeprefix("relax.")), *call.args)


def _is_simplified_wrongly(call: relax.Call, operand: relax.Expr) -> bool:
    """Adding zero changes a zero's sign, and the lowest integer has no negative."""
    if not isinstance(operand, GenericConst) or operand.ty.shape.values:
        return False
    value = operand.value.numpy()
    if value.dtype.kind == "i":
        return bool(value == np.iinfo(value.dtype).min)
    return bool(value == 0) and "float" in str(call.ty.dtype)


def legalize(module: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.LegalizeOps(_LEGALIZERS)(module)


_BINARY = ("add", "subtract", "equal", "less", "less_equal", "greater", "greater_equal")
_LEGALIZERS = {
    **{f"relax.{name}": _binary for name in _BINARY},
    "relax.nn.relu": _relu,
    "relax.clip": _clip,
    "relax.nn.max_pool2d": _max_pool2d,
}
