"""Strided views of buffers, which make reshapes, transposes, slices and broadcasts free."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from tunemill.kernels.access import Access, Axis, Mode, axis_offset, axis_size


@dataclass(eq=False)
class Buffer:
    """Flat storage: an input, a kernel's output or, with `load`, a constant."""

    size: int
    dtype: str
    load: Callable[[], np.ndarray] | None = None
    """Only compile calls it, so extracting tasks reads no weights."""
    within: "tuple[Buffer, int] | None" = None
    """For a part of another buffer: that one, and the element at which the part starts."""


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

    @classmethod
    def constant(cls, shape: Sequence[int], dtype: str, load: Callable[[], np.ndarray]) -> Self:
        return cls.whole(Buffer(prod(shape), dtype, load), shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis_size(axis) for axis in self.axes)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def is_constant(self) -> bool:
        return self.buffer.load is not None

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
        return sorted(range(len(self.axes)), key=lambda axis: -(self.stride(axis) or np.inf))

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

    def array(self, *, repeats: bool = True) -> np.ndarray:
        """A constant's elements in order, flat. Without `repeats`, broadcast ones come once."""
        assert self.buffer.load is not None
        flat = np.ascontiguousarray(self.buffer.load()).reshape(-1)
        modes = [mode for mode in self.modes if repeats or mode[1]]
        shape, strides = [size for size, _ in modes], [s * flat.itemsize for _, s in modes]
        strided = np.ndarray(
            shape, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides
        )
        return strided.reshape(-1)

    def access(self) -> Access:
        """How a kernel reads it. A constant is stored afresh, as `array(repeats=False)`."""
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
