"""A 1x1 convolution and the depthwise one after it, as one kernel."""

import math

from tunemill.kernels.expression import Expression
from tunemill.kernels.kernel import dimensions
from tunemill.kernels.sliding import Pair
from tunemill.kernels.window import Window


class Expansion(Window):
    """The operands are `left[1][pixel][k]`, `weight[1][k][c]` and `taps[kh][kw][c]`."""

    FAMILY = "expansion"

    image: Pair
    """The height and width of the expanded image."""
    expansion: Expression
    """The 1x1 convolution's epilogue, over `[1][pixel][c]`."""

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return self.expansion, *super().expressions

    @property
    def title(self) -> str:
        sizes = dimensions(*self.shape[1:3], *self.operands[1].shape[1:])
        return f"expand_depthwise{self.sliding.title}_{sizes}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        product = math.prod(self.operands[0].shape) * self.shape[3]
        return 2 * (product + math.prod(self.shape) * math.prod(self.sliding.kernel))
