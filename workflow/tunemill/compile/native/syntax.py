"""Python's values, and formulas over dimensions, as C expressions."""

import functools
import math
import string
from collections.abc import Iterable, Sequence

from tunemill.bundle.dimensions import Formula

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;()[]'-").encode())
_OPERATORS = {"add": "+", "mul": "*", "div": "/"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {
    "floordiv": "floor_divide",
    "mod": "modulo",
    "max": "fmax",
    "min": "fmin",
    "float": "",
}
_FRACTION_BITS = {"float16": 10, "bfloat16": 7}
_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}


def text(value: str) -> str:
    """Whatever a user's name for an input or a module holds, it stays inside the literal."""
    encoded = value.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in encoded) + '"'


def number(value: float) -> str:
    if math.isfinite(value):
        return float(value).hex()
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def struct(*members: object, **named: object) -> str:
    parts = [*map(_member, members), *(f".{name} = {_member(x)}" for name, x in named.items())]
    return "{" + ", ".join(parts) + "}"


def array(element: str, items: Iterable[object], separator: str = ", ") -> str:
    """C has no empty arrays, so a null pointer stands in."""
    members = separator.join(map(_member, items))
    return f"({element} const[]){{{members}}}" if members else "NULL"


def expression(formula: Formula, dimensions: Sequence[str]) -> str:
    """A double, computed from the array `sizes`. Sizes are far too small to be rounded."""
    if isinstance(formula, str):
        return f"(double)sizes[{dimensions.index(formula)}]"
    if not isinstance(formula, list | tuple):
        return f"({number(formula)})"
    name, operands = formula[0], [expression(each, dimensions) for each in formula[1:]]
    if name in _OPERATORS:
        return "(double)(" + f" {_OPERATORS[name]} ".join(operands) + ")"
    function = _FUNCTIONS.get(name, name)
    if name in ("max", "min"):
        return functools.reduce(lambda a, b: f"{function}({a}, {b})", operands)
    return f"{function}({', '.join(operands)})"


def store(pointer: str, value: str, dtype: str) -> str:
    if dtype in _FRACTION_BITS:
        return f"*(uint16_t *){pointer} = to_16_bits({value}, {_FRACTION_BITS[dtype]});"
    c_type = _TYPES.get(dtype, f"{dtype}_t")
    return f"*({c_type} *){pointer} = {value}{' != 0' * (dtype == 'bool')};"


def _member(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
