"""Elementwise operators of several operands, with PyTorch's type promotion."""

import functools
import operator

import torch
from tvm import relax

from tunemill.importer.builder import Unsupported
from tunemill.importer.converters.registry import AtenCall, aten, converts
from tunemill.importer.converters.unary import libm
from tunemill.importer.tensor import Scalar, Tensor

Operand = Tensor | Scalar

_COMPARISONS = {
    "eq": Tensor.equals,
    # TVM 0.27's `not_equal` is false for NaN.
    "ne": lambda x, y: ~x.equals(y),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_LARGEST_UNROLLED_POWER = 8


def _overloads(*names: str) -> list[torch._ops.OpOverload]:
    return [getattr(getattr(aten, name), kind) for name in names for kind in ("Tensor", "Scalar")]


def scaled(x: Tensor, factor: Scalar) -> Tensor:
    if factor == 1:
        return x
    if x.is_constant:
        return x.builder.constant(x.value * factor, x.literal).to(x.dtype)
    return _product(x, x.builder.tensor(factor, x.dtype))


def _product(x: Tensor, y: Tensor) -> Tensor:
    return _hide_zero(x) * _hide_zero(y)


def _hide_zero(x: Tensor) -> Tensor:
    """A zero as a weight: TVM 0.27 folds `x * 0` and `0 / x` even for NaN, and refuses `x / 0`."""
    if x.literal and x.dtype.is_floating_point and not x.value.any():
        return x.builder.constant(x.compact().value).expand(*x.shape)
    return x


@converts(*_overloads("add"))
def add(call: AtenCall, x: Operand, y: Operand, alpha: Scalar = 1) -> Tensor:
    return call.operand(x) + scaled(call.operand(y), alpha)


@converts(*_overloads("sub"))
def subtract(call: AtenCall, x: Operand, y: Operand, alpha: Scalar = 1) -> Tensor:
    return call.operand(x) - scaled(call.operand(y), alpha)


@converts(*_overloads("mul"))
def multiply(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    return _product(call.operand(x), call.operand(y))


@converts(*_overloads("div"), aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(call: AtenCall, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Tensor:
    x, y = call.operand(x), call.operand(y)
    if not x.dtype.is_floating_point:
        op = relax.op.floor_divide if rounding_mode == "floor" else relax.op.divide
        return call.builder.elementwise(op, x, _integer_divisor(y))
    x, y = _hide_zero(x), _hide_zero(y)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "trunc":
        return (x / y).to(call.dtype).widened().apply(relax.op.trunc)
    # Python's floor division, which `floor(x / y)` misses when the quotient rounds up.
    rest = libm("fmod", x, y)
    quotient = ((x - rest) / y).apply(relax.op.round)
    floored = libm("copysign", _signs_differ(rest, y).where(quotient - 1, quotient), x / y)
    return y.equals(0).where(x / y, floored)


@converts(*_overloads("remainder", "fmod"), aten.remainder.Scalar_Tensor)
def remainder(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    x, y = (call.builder.tensor(side, call.dtype).widened() for side in (x, y))
    sign_of_divisor = call.name == "remainder"
    if not x.dtype.is_floating_point:
        op = relax.op.floor_mod if sign_of_divisor else relax.op.mod
        return call.builder.elementwise(op, x, _integer_divisor(y))
    rest = libm("fmod", x, y)
    return _signs_differ(rest, y).where(rest + y, rest) if sign_of_divisor else rest


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _integer_divisor(y: Tensor) -> Tensor:
    """A zero would kill the process, so the kernel divides by one and the runtime raises."""
    y.builder.require_nonzero(y, "an integer is divided by zero")
    return y if y.is_constant else y.equals(0).where(1, y)


@converts(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(call: AtenCall, x: Operand, exponent: Operand) -> Tensor:
    base = call.operand(x)
    if not isinstance(exponent, Tensor):
        if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
            return functools.reduce(operator.mul, [base] * int(exponent))
        if exponent in (0.5, -0.5):
            return base.apply(relax.op.sqrt if exponent > 0 else relax.op.rsqrt)
    if not base.dtype.is_floating_point:
        raise Unsupported("it is a general power of integers")
    return libm("pow", base, call.builder.tensor(exponent, call.dtype).widened())


@converts(aten.atan2.default, aten.hypot.default, aten.copysign.Tensor, aten.copysign.Scalar)
def library_function(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    return libm(call.name, call.operand(x), call.operand(y))


@converts(aten.maximum.default)
def maximum(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    x, y = call.operand(x), call.operand(y)
    return ((x > y) | x.isnan()).where(x, y)


@converts(aten.minimum.default)
def minimum(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    x, y = call.operand(x), call.operand(y)
    return ((x < y) | x.isnan()).where(x, y)


@converts(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(call: AtenCall, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = call.operand(x)
    bounds = (-torch.inf if low is None else low, torch.inf if high is None else high)
    numbers = [float(bound) for bound in bounds if not isinstance(bound, Tensor)]
    if x.dtype.is_floating_point and len(numbers) == 2 and numbers[0] <= numbers[1]:
        return x.apply(relax.op.clip, *numbers)
    if not all(_fits(bound, x.dtype) for bound in (low, high)):
        raise Unsupported("a bound lies outside the range of its type")
    if low is not None:
        x = maximum(call, x, low)
    return x if high is None else minimum(call, x, high)


@converts(*_overloads(*_COMPARISONS))
def compare(call: AtenCall, x: Tensor, y: Operand) -> Tensor:
    examples = [
        torch.empty(side.shape, dtype=side.dtype, device="meta")
        if isinstance(side, Tensor)
        else side
        for side in (x, y)
    ]
    common = torch.result_type(*examples)
    if not _fits(y, common):
        raise Unsupported("it compares with a number outside the range of its type")
    if x is y and call.name in ("eq", "ne", "le", "ge"):
        # These only ask whether the number is NaN.
        is_nan = x.widened().isnan().expand(*x.shape)
        return is_nan if call.name == "ne" else ~is_nan
    sides = (call.builder.tensor(side, common).widened() for side in (x, y))
    return _COMPARISONS[call.name](*sides)


def _fits(number: Operand | None, dtype: torch.dtype) -> bool:
    if not isinstance(number, int) or dtype.is_floating_point or dtype == torch.bool:
        return True
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


@converts(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default)
def logical(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    op = _LOGIC[call.name.split("_")[1]]
    return op(call.builder.tensor(x, torch.bool), call.builder.tensor(y, torch.bool))


@converts(*_overloads("bitwise_and", "bitwise_or", "bitwise_xor"))
def bitwise(call: AtenCall, x: Operand, y: Operand) -> Tensor:
    if call.dtype == torch.bool:
        return logical(call, x, y)
    op = getattr(relax.op, call.name)
    return call.builder.elementwise(op, call.operand(x), call.operand(y))


@converts(aten.where.self)
def where(call: AtenCall, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.to(torch.bool).where(call.operand(x), call.operand(y))
