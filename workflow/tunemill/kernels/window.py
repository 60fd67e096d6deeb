"""Depthwise convolution and pooling, which treat each channel on its own."""

import math
from typing import Literal

from tunemill.kernels.kernel import FusedKernel, dimensions
from tunemill.kernels.sliding import Sliding


class Window(FusedKernel):
    """The operands are `image[n][h][w][c]` and, for a convolution, `weight[kh][kw][c]`."""

    FAMILY = "window"

    sliding: Sliding
    reduction: Literal["sum", "max"]

    @property
    def title(self) -> str:
        kind = "depthwise" if len(self.operands) > 1 else f"{self.reduction}pool"
        return f"{kind}{self.sliding.title}_{dimensions(*self.shape[1:])}{self.epilogue.suffix}"

    @property
    def flops(self) -> int:
        return len(self.operands) * math.prod(self.shape) * math.prod(self.sliding.kernel)
