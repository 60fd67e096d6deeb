"""Vectorizable forms of exp, erf and tanh for float32, each within about 5e-7 of the true value.

LLVM calls the C library once for each lane, which is 12 to 30 times slower. The coefficients are
minimax fits of the relative error. Infinities and NaN give what the C library gives, and exp
rounds results below about 2e-38 to zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import tvm_ffi
from tvm import DataType, tirx
from tvm.ir import Call, Op

Vector: TypeAlias = tirx.Expr

_EXP = (1.0, 0.9999997, 0.4999915, 0.16667636, 0.041897934, 0.008290314)
_ERF = (
    (1.1283791, 0.18966785, 0.05266822, 0.0037383907, 0.00028506332, 2.0664668e-06),
    (1.0, 0.5014215, 0.11381938, 0.014914366, 0.0011573872, 3.8270013e-05),
)
_TANH = (
    (1.0, 0.13381025, 0.0034955873, 2.060907e-05, 1.3354645e-08),
    (1.0, 0.46714342, 0.025876978, 0.00032856336, 7.7765515e-07),
)
_LN2_HIGH = 0.693359375
"""ln 2 to so few bits that its product with any exponent is exact."""
_SHIFT = 1.5 * 2**23 + 126
"""Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits."""


def _like(value: float, x: Vector) -> Vector:
    lanes = DataType(x.ty.dtype).lanes
    scalar = tirx.const(value, "float32")
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _let(value: Vector, body: Callable[[Vector], Vector]) -> Vector:
    var = tirx.Var("t", str(value.ty.dtype))
    return tirx.Let(var, value, body(var))


def _clamp(value: Vector, low: float, high: float) -> Vector:
    """A NaN passes through."""
    lowest, highest = _like(low, value), _like(high, value)
    raised = _let(value, lambda x: tirx.Select(x < lowest, lowest, x))
    return _let(raised, lambda x: tirx.Select(highest < x, highest, x))


def _polynomial(coefficients: Sequence[float], x: Vector) -> Vector:
    total = _like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _like(coefficient, x)
    return total


def _exp(value: Vector) -> Vector:
    """2 p(r) 2^(n - 1), for x = n ln 2 + r. The halved power reaches both zero and overflow."""
    floats = str(value.ty.dtype)

    def scaled(x: Vector, shifted: Vector) -> Vector:
        n = shifted - _like(_SHIFT, x)
        r = n * _like(_LN2_HIGH - math.log(2), x) + (n * _like(-_LN2_HIGH, x) + x)
        power = tirx.reinterpret(
            floats, tirx.reinterpret(floats.replace("float", "int"), shifted) << 23
        )
        return _let(r, lambda r: _polynomial([2 * c for c in _EXP], r)) * power

    def reduce(x: Vector) -> Vector:
        shifted = x * _like(math.log2(math.e), x) + _like(_SHIFT, x)
        return _let(shifted, lambda shifted: scaled(x, shifted))

    return _let(_clamp(value, -87.3, 89.0), reduce)


def _odd_ratio(value: Vector, fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Vector:
    """Just past its fitted range each ratio exceeds 1, so the clamp makes it saturate exactly."""

    def ratio(x: Vector) -> Vector:
        return _let(x * x, lambda t: x * _polynomial(fit[0], t) / _polynomial(fit[1], t))

    return _clamp(_let(_clamp(value, -limit, limit), ratio), -1.0, 1.0)


_FORMS: dict[str, Callable[[Vector], Vector]] = {
    "tirx.exp": _exp,
    "tirx.erf": lambda x: _odd_ratio(x, _ERF, 4.5),
    "tirx.tanh": lambda x: _odd_ratio(x, _TANH, 11.0),
}


def _name(call: Call) -> str:
    return call.op.name if isinstance(call.op, Op) else ""


def approximate_functions(body: tirx.Stmt) -> tirx.Stmt:
    def visit(call: Call) -> Vector:
        if _name(call) in _FORMS and str(call.ty.dtype).startswith("float32"):
            return _FORMS[_name(call)](call.args[0])
        return call

    return tvm_ffi.structural_map(body, (Call, visit))


def compare_for_nan(body: tirx.Stmt) -> tirx.Stmt:
    """TVM 0.27 cannot vectorize `isnan`, and its simplifier folds `x == x`: run this between."""

    def visit(call: Call) -> Vector:
        return tirx.Not(tirx.EQ(*[call.args[0]] * 2)) if _name(call) == "tirx.isnan" else call

    return tvm_ffi.structural_map(body, (Call, visit))
