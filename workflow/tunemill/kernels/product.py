"""Dense and batched products, and the unpadded convolutions that strides alone turn into one."""

from math import prod

from tunemill.kernels.kernel import FusedKernel, dimensions


class Product(FusedKernel):
    """The operands are `left[group][row][k]` and `right[group][k][column]`."""

    FAMILY = "product"

    interleaved: bool = False
    """The output is `[row][group][column]`, as of a convolution, not `[group][row][column]`."""
    diagonal: int = 1
    """The right side is zero but for this many blocks on its diagonal."""

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Groups, rows, depth and columns."""
        groups, depth, columns = self.operands[1].shape
        return groups, prod(self.shape) // (groups * columns), depth, columns

    @property
    def title(self) -> str:
        groups, *rest = self.sizes
        return f"product_{dimensions(*[groups] * (groups > 1), *rest)}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        return 2 * prod(self.sizes) // self.diagonal
