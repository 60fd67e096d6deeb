"""A product and the kernel that makes its left side, as one kernel."""

from tunemill.kernels.access import Access
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.kernel import Kernel, dimensions
from tunemill.kernels.product import Product
from tunemill.kernels.rows import Rows
from tunemill.kernels.window import Window


class Chained(Kernel):
    """The inputs are those of `first`, then those of `product` but for its left side."""

    FAMILY = "chained"

    first: Expansion | Window | Rows
    product: Product

    @property
    def title(self) -> str:
        groups, _, _, columns = self.product.sizes
        sizes = dimensions(*[groups] * (groups > 1), columns)
        return f"{self.first.title}_product_{sizes}{self.product.epilogue.suffix}"

    @property
    def flops(self) -> int:
        return self.first.flops + self.product.flops

    @property
    def inputs(self) -> tuple[Access, ...]:
        return self.first.inputs + self.product.inputs[1:]

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return self.product.output_shapes

    @property
    def bytes(self) -> int:
        return self.first.bytes + self.product.bytes - 2 * 4 * self.product.operands[0].size
