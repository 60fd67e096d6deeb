"""Convolutions: products whose rows are the output's pixels."""

from tvm import te, tirx

from tunemill.arithmetic.formula import Capture
from tunemill.arithmetic.narrow import to_float32
from tunemill.kernels.kernel import dimensions
from tunemill.kernels.product import Product
from tunemill.kernels.sliding import Sliding


class Convolution(Product):
    """The operands are `image[n][h][w][c]` and `weight[group][(kh, kw, c)][column]`.

    In int8 there is also `zero[c]`, the integer that stands for zero and so pads the image.
    """

    FAMILY = "convolution"

    interleaved: bool = True
    sliding: Sliding

    @property
    def title(self) -> str:
        groups, _, _, columns = self.sizes
        sizes = dimensions(*self.sliding.output, self.operands[0].shape[3], groups * columns)
        return f"conv{self.sliding.title}_{sizes}{self.epilogue.suffix}"

    @property
    def channels_last(self) -> bool:
        channels = self.operands[0].axes[3]
        return bool(channels) and channels[-1][1] == 1

    def read_padded(self, image: te.Tensor, *position: tirx.Expr) -> tirx.Expr:
        """The element of the padded image at `[n][h][w][c]`, in float32."""
        access = self.operands[0]

        def read(*inside: tirx.Expr) -> tirx.Expr:
            return Capture().hide(to_float32(access.read(image, *inside)))

        return self.sliding.read_padded(read, access.shape[1:3], position, 0.0)
