"""Vectorizable forms of exp, erf and tanh for float32, each within about 5e-7 of the true value.

LLVM calls the C library once for each lane, which is 12 to 30 times slower. The coefficients are
minimax fits of the relative error. Infinities and NaN give what the C library gives, and exp
rounds results below about 2e-38 to zero.
"""

import math
from collections.abc import Callable, Sequence

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Op

Scalar = tirx.Expr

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


def _number(value: float) -> Scalar:
    return tirx.const(value, "float32")


def _let(value: Scalar, body: Callable[[Scalar], Scalar]) -> Scalar:
    var = tirx.Var("t", value.ty.dtype)
    return tirx.Let(var, value, body(var))


def _clamp(value: Scalar, low: float, high: float) -> Scalar:
    """A NaN passes through."""
    raised = _let(value, lambda x: tirx.Select(x < _number(low), _number(low), x))
    return _let(raised, lambda x: tirx.Select(_number(high) < x, _number(high), x))


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Scalar:
    total = _number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + _number(coefficient)
    return total


def _exp(value: Scalar) -> Scalar:
    """2 p(r) 2^(n - 1), for x = n ln 2 + r. The halved power reaches both zero and overflow."""

    def scaled(x: Scalar, n: Scalar) -> Scalar:
        r = n * _number(_LN2_HIGH - math.log(2)) + (n * _number(-_LN2_HIGH) + x)
        # Adding 1.5 * 2^23 leaves an integer in the low bits, without a conversion.
        bits = tirx.reinterpret("int32", n + _number(1.5 * 2**23 + 126)) << 23
        power = tirx.reinterpret("float32", bits)
        return _let(r, lambda r: _polynomial([2 * c for c in _EXP], r)) * power

    def reduce(x: Scalar) -> Scalar:
        return _let(tirx.nearbyint(x * _number(math.log2(math.e))), lambda n: scaled(x, n))

    return _let(_clamp(value, -87.3, 89.0), reduce)


def _odd_ratio(value: Scalar, fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Scalar:
    """Just past its fitted range each ratio exceeds 1, so the clamp makes it saturate exactly."""

    def ratio(x: Scalar) -> Scalar:
        return _let(x * x, lambda t: x * _polynomial(fit[0], t) / _polynomial(fit[1], t))

    return _clamp(_let(_clamp(value, -limit, limit), ratio), -1.0, 1.0)


_FORMS: dict[str, Callable[[Scalar], Scalar]] = {
    "tirx.exp": _exp,
    "tirx.erf": lambda x: _odd_ratio(x, _ERF, 4.5),
    "tirx.tanh": lambda x: _odd_ratio(x, _TANH, 11.0),
    # TVM 0.27 scalarizes `isnan`, and its simplifier, which has run by now, folds `x == x`.
    "tirx.isnan": lambda value: _let(value, lambda x: tirx.Not(tirx.EQ(x, x))),
}


def approximate_functions(body: tirx.Stmt) -> tirx.Stmt:
    def visit(call: Call) -> Scalar:
        form = _FORMS.get(call.op.name) if isinstance(call.op, Op) else None
        return form(call.args[0]) if form and call.args[0].ty.dtype == "float32" else call

    return tvm_ffi.structural_map(body, (Call, visit))
