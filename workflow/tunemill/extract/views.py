"""Strided views of buffers, which make reshapes, transposes, slices and broadcasts free."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Literal, Self

from tunemill.kernels.access import Access, Axis, Mode, axis_offset, axis_size


@dataclass(frozen=True)
class Buffer:
    """Flat storage: an input, a kernel's output or, with a `source`, a constant."""

    number: int
    """Tells it from the graph's other buffers."""
    size: int
    dtype: str
    source: "Source | None" = field(default=None, compare=False)
    within: "tuple[Buffer, int] | None" = field(default=None, compare=False)
    """For a part of another buffer: that one, and the element at which the part starts."""


@dataclass(frozen=True)
class ImportedWeight:
    index: int


@dataclass(frozen=True)
class InlineValues:
    base64: str


@dataclass(frozen=True)
class Concatenation:
    parts: "tuple[View, ...]"


@dataclass(frozen=True)
class MergedGroups:
    """A convolution's `weight[group][kh][kw][c][column]`, with `count` groups on each diagonal."""

    weight: "View"
    count: int


@dataclass(frozen=True)
class Computed:
    """An elementwise function of constants that have one shape."""

    op: Literal["add", "multiply", "divide", "to_bfloat16"]
    arguments: "tuple[View, ...]"


@dataclass(frozen=True)
class Quantized:
    """`matrix[group][k][column]` in int8: its integers, or the scale or offset of each column.

    A sum of products with the integers, times the scale and plus the offset, is the true sum.
    """

    part: Literal["integers", "scales", "offsets"]
    matrix: "View"
    limit: int
    inputs: "View | None"
    """If the other side is quantized too: its scale, zero point and mean, as `[3][group][k]`."""


Source = ImportedWeight | InlineValues | Concatenation | MergedGroups | Computed | Quantized
"""How compile makes a constant's elements. Extract thus neither reads nor copies the weights."""


def coalesce(modes: Iterable[Mode]) -> Axis:
    merged: list[Mode] = []
    for size, stride in modes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[int]) -> Self:
        """The buffer in row-major order."""
        axes = (coalesce([(size, prod(shape[i + 1 :]))]) for i, size in enumerate(shape))
        return cls(buffer, 0, tuple(axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis_size(axis) for axis in self.axes)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def is_constant(self) -> bool:
        return self.buffer.source is not None

    @property
    def modes(self) -> list[Mode]:
        return [mode for axis in self.axes for mode in axis]

    @property
    def is_whole(self) -> bool:
        """Whether it walks its entire buffer in order."""
        return self.offset == 0 and coalesce(self.modes) == coalesce([(self.buffer.size, 1)])

    @property
    def footprint(self) -> int:
        """How many different elements it reads."""
        return prod(size for size, stride in self.modes if stride)

    def stride(self, axis: int) -> int:
        """The step along an axis from its first element; 0 if it has only one."""
        return self.axes[axis][-1][1] if self.axes[axis] else 0

    def storage_order(self) -> list[int]:
        """The axes from the outermost to the innermost."""
        return sorted(range(len(self.axes)), key=lambda axis: -(self.stride(axis) or inf))

    def reshape(self, shape: Sequence[int]) -> Self | None:
        """None where no strides can express it."""
        left = list(coalesce(self.modes))
        axes = []
        for wanted in shape:
            axis = []
            while wanted > 1:
                size, stride = left.pop(0)
                if wanted % size:
                    if size % wanted:
                        return None
                    left.insert(0, (size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                axis.append((size, stride))
                wanted //= size
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def group(self, *groups: Iterable[int]) -> Self:
        """One axis for each group of axes, in the order given."""
        axes = (coalesce(mode for axis in group for mode in self.axes[axis]) for group in groups)
        return replace(self, axes=tuple(axes))

    def permute(self, order: Iterable[int]) -> Self:
        return self.group(*([axis] for axis in order))

    def broadcast(self, shape: Sequence[int]) -> Self:
        axes = [()] * (len(shape) - len(self.axes)) + list(self.axes)
        stretched = (axis or coalesce([(size, 0)]) for axis, size in zip(axes, shape, strict=True))
        return replace(self, axes=tuple(stretched))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Self | None:
        """None where no strides can express it."""
        modes = self.axes[axis]
        if count == axis_size(modes) and step == 1:
            return self
        if count > 1 and len(modes) > 1:
            return None
        axes = list(self.axes)
        axes[axis] = coalesce([(count, self.stride(axis) * step)])
        return replace(self, offset=self.offset + axis_offset(modes, start), axes=tuple(axes))

    def without_repeats(self) -> Self:
        """One axis over the same elements, in which those that are broadcast come once."""
        return replace(self, axes=(tuple(mode for mode in self.modes if mode[1]),))

    def access(self) -> Access:
        """How a kernel reads it. A constant is stored afresh, as `without_repeats()`."""
        if not self.is_constant:
            size, offset, axes = self.buffer.size, self.offset, self.axes
            return Access(size=size, dtype=self.dtype, offset=offset, axes=axes, constant=False)
        left = self.footprint
        compact = []
        for axis in self.axes:
            modes = []
            for size, stride in axis:
                left //= size if stride else 1
                modes.append((size, left if stride else 0))
            compact.append(coalesce(modes))
        return Access(
            size=self.footprint, dtype=self.dtype, offset=0, axes=tuple(compact), constant=True
        )
