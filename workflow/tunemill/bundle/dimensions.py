"""Symbolic dimensions: their ranges, the sizes that get programs, and formulas over them."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

Sizes = dict[str, int]
"""A size for each dimension, by name."""

Formula = Any
"""A number, a dimension's name, or a list: a key of `OPERATIONS`, then formulas."""

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "max": max,
    "min": min,
    "float": float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}

MAX_EXACT_SIZES = 32
"""A dimension that cannot be padded gets a program for each size, if it has no more than this."""
PIECE_GROWTH = 4
"""Along a dimension that calls are split on, each program has this many times the rows before."""

_FIXED_COST = 8
"""Reading the weights costs as much as this many positions, so small buckets can be wider."""
_NEAR = 0.93
"""A sample of at least this fraction of a bucket's ideal size becomes that bucket."""


@dataclass(frozen=True, kw_only=True)
class Dimension:
    name: str
    min: int
    max: int
    samples: tuple[int, ...]
    axes: tuple[tuple[int, int], ...]
    """Where it appears: an input's position among the flat inputs, and that input's axis."""
    rung_ratio: float = 1.2
    """About how many times larger each bucket is than the one below."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        axes = tuple(map(tuple, fields["axes"]))
        return replace(cls(**fields), samples=tuple(fields["samples"]), axes=axes)

    @property
    def is_leading(self) -> bool:
        return any(axis == 0 for _, axis in self.axes)

    @property
    def buckets(self) -> list[int]:
        """The sizes that calls are padded to, ascending. Samples are among them, so that the
        programs there use tuned kernels."""
        buckets = [self.max]
        while True:
            ideal = (buckets[-1] + _FIXED_COST) / self.rung_ratio - _FIXED_COST
            step = 4 if ideal < 32 else 8 if ideal < 512 else 32
            near = [size for size in self.samples if _NEAR * ideal <= size < buckets[-1]]
            lower = max(near, default=step * round(ideal / step))
            if not self.min <= lower < buckets[-1]:
                return buckets[::-1]
            buckets.append(lower)


def sample_sizes(dimensions: Sequence[Dimension]) -> list[Sizes]:
    return combinations({dimension.name: dimension.samples for dimension in dimensions})


def combinations(choices: Mapping[str, Sequence[int]]) -> list[Sizes]:
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> Any:
    if isinstance(formula, str):
        return sizes[formula]
    if isinstance(formula, list | tuple):
        return OPERATIONS[formula[0]](*(evaluate(operand, sizes) for operand in formula[1:]))
    return formula
