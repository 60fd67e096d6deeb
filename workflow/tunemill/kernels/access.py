"""How a kernel reads an argument: a flat buffer and a strided view of it.

Reshapes, transposes, slices, broadcasts and the windows of a convolution are all strides, so
none of them costs a copy.
"""

from math import prod

from tvm import te, tirx

from tunemill.support.records import Value

Mode = tuple[int, int]
"""A size and a stride."""

Axis = tuple[Mode, ...]
"""One logical axis, outermost mode first. An axis of size 1 has no modes."""


def axis_size(axis: Axis) -> int:
    return prod(size for size, _ in axis)


def axis_offset(axis: Axis, position: tirx.Expr | int) -> tirx.Expr | int:
    offset: tirx.Expr | int = 0
    coordinates = unravel(position, [size for size, _ in axis])
    for coordinate, (_, stride) in zip(coordinates, axis, strict=True):
        offset = offset + coordinate * stride
    return offset


def unravel(position: tirx.Expr | int, sizes: list[int]) -> list[tirx.Expr | int]:
    """The row-major coordinates of a position."""
    coordinates = []
    for index, size in enumerate(sizes):
        coordinate = position // prod(sizes[index + 1 :])
        coordinates.append(coordinate % size if index else coordinate)
    return coordinates


class Access(Value):
    size: int
    """The number of elements in the whole buffer."""
    dtype: str
    offset: int
    axes: tuple[Axis, ...]
    constant: bool
    """Whether it is known at compile time, as weights are."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis_size(axis) for axis in self.axes)

    def placeholder(self, name: str) -> te.Tensor:
        return te.placeholder((self.size,), self.dtype, name)

    def index(self, *position: tirx.Expr | int) -> tirx.Expr | int:
        """Where a position lies in the buffer. Axes left out are at 0."""
        index: tirx.Expr | int = self.offset
        for axis, coordinate in zip(self.axes, position, strict=False):
            index = index + axis_offset(axis, coordinate)
        return index

    def read(self, tensor: te.Tensor, *position: tirx.Expr | int) -> tirx.Expr:
        return tensor(self.index(*position))
