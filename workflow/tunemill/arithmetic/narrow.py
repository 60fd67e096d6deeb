"""bfloat16 and 8-bit numbers, spelled out in operations that any TVM and any processor have.

A bfloat16 is stored as its bits, in a uint16: TVM 0.27 cannot generate code for vectors of its own
bfloat16, and no model has a uint16 tensor. A *word* is an int32 that holds two bfloat16 or four
8-bit integers, the first in its low bits.
"""

import functools
from collections.abc import Sequence

from tvm import DataType, tirx

from tunemill.arithmetic.formula import Expr, dtype_of

BFLOAT16 = "uint16"
_QUIET_NAN = 0x7FC0


def _int(value: int) -> Expr:
    return tirx.const(value, "int32")


def to_bfloat16(x: Expr) -> Expr:
    """To the nearest, and ties to even."""
    bits = tirx.reinterpret("int32", x)
    odd = tirx.BitwiseAnd(tirx.RShift(bits, _int(16)), _int(1))
    rounded = tirx.RShift(tirx.Add(bits, tirx.Add(odd, _int(0x7FFF))), _int(16))
    return tirx.Cast(BFLOAT16, tirx.Select(tirx.isnan(x), _int(_QUIET_NAN), rounded))


def argument_of_to_bfloat16(cast: tirx.Cast) -> Expr | None:
    is_one = dtype_of(cast) == BFLOAT16 and isinstance(cast.value, tirx.Select)
    return cast.value.condition.args[0] if is_one else None


def to_float32(x: Expr) -> Expr:
    """A stored number's value."""
    if dtype_of(x) == BFLOAT16:
        return tirx.reinterpret("float32", tirx.LShift(tirx.Cast("int32", x), _int(16)))
    return x if dtype_of(x) == "float32" else tirx.Cast("float32", x)


def saturate(x: Expr) -> Expr:
    """The integer part, kept within 0 to 255. A NaN gives 0."""
    low, high = tirx.const(0, "float32"), tirx.const(255, "float32")
    raised = tirx.Select(tirx.GT(x, low), x, low)
    return tirx.Cast("int32", tirx.Select(tirx.LT(raised, high), raised, high))


def per_word(dtype: str) -> int:
    return 32 // int(DataType(dtype).bits)


def word_of(elements: Sequence[Expr]) -> Expr:
    bits = DataType(dtype_of(elements[0])).bits
    fields = (tirx.Cast("int32", tirx.Cast(f"uint{bits}", each)) for each in elements)
    shifted = (tirx.LShift(field, _int(bits * place)) for place, field in enumerate(fields))
    return functools.reduce(tirx.BitwiseOr, shifted)


def truncated_word(first: Expr, second: Expr) -> Expr:
    """Of two float32, each without its low half."""
    low, high = (tirx.reinterpret("int32", each) for each in (first, second))
    low = tirx.BitwiseAnd(tirx.RShift(low, _int(16)), _int(0xFFFF))
    return tirx.BitwiseOr(low, tirx.BitwiseAnd(high, _int(-0x10000)))


def elements_of(word: Expr, dtype: str) -> list[Expr]:
    """As float32 for bfloat16, and as int32 for integers."""
    if dtype == BFLOAT16:
        halves = tirx.LShift(word, _int(16)), tirx.BitwiseAnd(word, _int(-0x10000))
        return [tirx.reinterpret("float32", half) for half in halves]
    shifted = (tirx.RShift(word, _int(shift)) for shift in range(0, 32, 8))
    return [tirx.Cast("int32", tirx.Cast(dtype, each)) for each in shifted]


def dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return functools.reduce(tirx.Add, map(tirx.Mul, left, right))
