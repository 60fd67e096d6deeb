"""Products in bfloat16 and int8 treat a word of their reduction as one element.

Tiles, tails and prefetching then work as they do in float32, whose word holds one number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from tvm import te, tirx

from tunemill.arithmetic import narrow
from tunemill.arithmetic.formula import Capture, Expr
from tunemill.arithmetic.narrow import per_word
from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.nest import Nest, ceil_div
from tunemill.backends.cpu.nonfinite import unless_filler
from tunemill.kernels.access import Access
from tunemill.kernels.sliding import Reader


def multiply(left: Expr, right: Expr, dtypes: Sequence[str], skips_filler: bool = False) -> Expr:
    """One step of a reduction. A float32 on the left may meet a weight that is stored narrower."""
    if dtypes[0] == "float32":
        weight = Capture().hide(narrow.to_float32(right))
        return (unless_filler(weight, left) if skips_filler else left) * weight
    values, weights = map(narrow.elements_of, (left, right), dtypes)
    if skips_filler:
        values = list(map(unless_filler, weights, values))
    return Capture().hide(narrow.dot(values, weights))


def as_words(access: Access, axis: int) -> Access | None:
    """The same view in words along an axis. None if its words are not whole and aligned."""
    if (count := per_word(access.dtype)) == 1:
        return access
    if not access.axes[axis] or access.axes[axis][-1][1] != 1:
        return None
    axes = [list(modes) for modes in access.axes]
    run, _ = axes[axis].pop()
    strides = (stride for modes in axes for _, stride in modes)
    if any(number % count for number in (run, access.size, access.offset, *strides)):
        return None
    axes = [[(size, stride // count) for size, stride in modes] for modes in axes]
    axes[axis].append((run // count, 1))
    size, offset = access.size // count, access.offset // count
    fields = {"size": size, "dtype": "int32", "offset": offset, "axes": tuple(map(tuple, axes))}
    return access.model_copy(update=fields)


def gather_word(read: Callable[[Expr], Expr], word: Expr, length: int, dtype: str) -> Expr:
    """A word of a run of `length` elements. Zeros fill the last one."""
    count, elements = per_word(dtype), []
    for place in range(count):
        k, zero = word * count + place, tirx.const(0, dtype)
        if place >= length:
            elements.append(zero)
        elif length % count and place >= length % count:
            elements.append(tirx.if_then_else(k < length, read(k), zero))
        else:
            elements.append(read(k))
    return narrow.word_of(elements) if count > 1 else elements[0]


def reader(access: Access, name: str, run: int) -> tuple[te.Tensor, Reader]:
    """The argument, and what reads it in words along its last axis, which is made of runs."""
    count, whole = per_word(access.dtype), as_words(access, len(access.axes) - 1)
    if whole is not None and run % count == 0:
        tensor = whole.placeholder(name)
        return tensor, partial(whole.read, tensor)
    tensor, words = access.placeholder(name), ceil_div(run, count)

    def read(*position: Expr) -> Expr:
        *outer, word = position
        start = word // words * run
        return gather_word(
            lambda k: access.read(tensor, *outer, start + k), word % words, run, access.dtype
        )

    return tensor, read


def pack_words(weight: np.ndarray, run: int) -> np.ndarray:
    """`[group][depth][columns]` in words along the depth. Each run ends with a whole word."""
    groups, _, columns = weight.shape
    count, runs = 4 // weight.itemsize, weight.reshape(groups, -1, run, columns)
    if run % count:
        runs = np.pad(runs, ((0, 0), (0, 0), (0, -run % count), (0, 0)))
    parts = runs.reshape(groups, -1, count, columns)
    return np.stack([parts[:, :, place] for place in range(count)], -1).view(np.int32)[..., 0]


@dataclass(frozen=True)
class LeftSide:
    """A product's `[group][row][k]`. Words that are not whole in memory are gathered first."""

    access: Access

    @property
    def depths(self) -> list[int]:
        """The reduction's loops, in words."""
        if (words := as_words(self.access, 2)) is None:
            return [ceil_div(self.access.shape[2], per_word(self.access.dtype))]
        return [size for size, _ in words.axes[2]] or [1]

    @property
    def _is_transposed(self) -> bool:
        return bool(self.access.axes[1]) and self.access.axes[1][-1][1] == 1

    def tensor(self) -> tuple[te.Tensor, Callable[[Expr, Expr, Sequence[Expr]], Expr]]:
        """The argument, and what reads it at a group, a row and the reduction's coordinates."""
        if (words := as_words(self.access, 2)) is not None:
            left, modes = words.placeholder("left"), words.axes[2] or ((1, 0),)

            def read(group: Expr, row: Expr, ks: Sequence[Expr]) -> Expr:
                steps = (k * stride for k, (_, stride) in zip(ks, modes, strict=True))
                return left(sum(steps, words.index(group, row)))

            return left, read
        access, left = self.access, self.access.placeholder("left")
        groups, rows, depth = access.shape
        order = slice(None, None, -1 if self._is_transposed else 1)

        def gather(g: Expr, a: Expr, b: Expr) -> Expr:
            row, word = (a, b)[order]
            return gather_word(lambda k: access.read(left, g, row, k), word, depth, access.dtype)

        gathered = te.compute((groups, *(rows, *self.depths)[order]), gather, "gathered")
        return left, lambda group, row, ks: gathered(group, *(row, *ks)[order])

    def schedule(self, nest: Nest) -> None:
        if as_words(self.access, 2) is None:
            *outer, last = nest.loops("gathered")
            nest.parallel(*outer, enabled=jobs.is_worth_threads(prod(self.access.shape), nest.cpu))
            if self._is_transposed:
                nest.vectorize(last)
