"""Activations to within about 2e-4, for results that are rounded to bfloat16 or to 8 bits anyway.

They take half the instructions of the float32 forms, which beside an int8 product is a tenth of a
transformer's time. The coefficients are minimax fits.
"""

import math

from tvm import tirx

from tunemill.arithmetic.approximations import clamp, fma, number, polynomial
from tunemill.arithmetic.formula import Expr

_GELU = (
    0.39787037,
    -0.0645545167,
    0.00876372724,
    -8.12193323e-4,
    4.77643705e-5,
    -1.58884712e-6,
    2.25885359e-8,
)
_GELU_TANH = (
    0.397713683,
    -0.0645969104,
    0.00881880261,
    -8.24492933e-4,
    4.89363626e-5,
    -1.64081372e-6,
    2.34705744e-8,
)
_GELU_REACH = 4.0
"""Each fit is of (the factor of x, less a half) / x in x squared, and is 0 and 1 at the ends."""
_POWER_OF_TWO = (0.99992807, 0.69326098, 0.24261123, 0.055171766)
_SHIFT = 1.5 * 2**23 + 127
"""Adding it rounds to an integer, and leaves that integer's biased exponent in the low bits."""


def _gelu(value: Expr, fit: tuple[float, ...]) -> Expr:
    reach = number(_GELU_REACH)
    raised = tirx.Select(tirx.LT(value, -reach), -reach, value)
    x = tirx.Select(tirx.LT(reach, raised), reach, raised)
    return tirx.Mul(raised, fma(x, polynomial(fit, tirx.Mul(x, x)), number(0.5)))


def gelu(value: Expr) -> Expr:
    return _gelu(value, _GELU)


def gelu_tanh(value: Expr) -> Expr:
    return _gelu(value, _GELU_TANH)


def _exp(x: Expr, sign: int) -> tuple[Expr, Expr]:
    """Two factors of `exp(sign * x)`. The second is zero where the exponent is -88."""
    log2e = number(sign * math.log2(math.e))
    shifted = fma(x, log2e, number(_SHIFT))
    fraction = fma(x, log2e, tirx.Sub(number(_SHIFT), shifted))
    bits = tirx.LShift(tirx.reinterpret("int32", shifted), tirx.const(23, "int32"))
    return polynomial(_POWER_OF_TWO, fraction), tirx.reinterpret("float32", bits)


def exp_of_negative(value: Expr) -> Expr:
    """`exp(value)`, for a value that is at most zero."""
    return tirx.Mul(*_exp(tirx.Select(tirx.LT(value, number(-88)), number(-88), value), 1))


def silu(value: Expr) -> Expr:
    return tirx.Div(value, fma(*_exp(clamp(value, -88, 88), -1), number(1)))
