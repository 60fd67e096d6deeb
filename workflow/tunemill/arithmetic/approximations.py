"""Vectorizable forms of exp, erf and tanh for float32, each within about 5e-7 of the true value.

LLVM calls the C library once for each lane, which is 12 to 30 times slower. The coefficients are
minimax fits of the relative error. Infinities and NaN give what the C library gives, and exp
rounds results below about 2e-38 to zero.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tunemill.arithmetic.formula import Expr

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


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_intrin("float32", "tirx.fma", a, b, c)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """A NaN passes through."""
    raised = tirx.Select(x < number(low), number(low), x)
    return tirx.Select(number(high) < raised, number(high), raised)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, number(coefficient))
    return total


def _exp(value: Expr) -> Expr:
    """2 p(r) 2^(n - 1), for x = n ln 2 + r. The halved power reaches both zero and overflow."""
    x = clamp(value, -87.3, 89.0)
    shifted = fma(x, number(math.log2(math.e)), number(_SHIFT))
    n = shifted - number(_SHIFT)
    r = fma(n, number(_LN2_HIGH - math.log(2)), fma(n, number(-_LN2_HIGH), x))
    power = tirx.reinterpret("float32", tirx.reinterpret("int32", shifted) << 23)
    return polynomial([2 * c for c in _EXP], r) * power


def _odd_ratio(value: Expr, fit: tuple[Sequence[float], Sequence[float]], limit: float) -> Expr:
    """Just past its fitted range each ratio exceeds 1, so the clamp makes it saturate exactly."""
    x = clamp(value, -limit, limit)
    square = x * x
    return clamp(x * polynomial(fit[0], square) / polynomial(fit[1], square), -1.0, 1.0)


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {
    "tirx.exp": _exp,
    "tirx.erf": lambda x: _odd_ratio(x, _ERF, 4.5),
    "tirx.tanh": lambda x: _odd_ratio(x, _TANH, 11.0),
}
