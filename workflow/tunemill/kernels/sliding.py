"""The geometry of a window that slides over an image."""

from collections.abc import Callable

from tvm import tirx

from tunemill.support.records import Value

Pair = tuple[int, int]
Reader = Callable[..., tirx.Expr]


class Sliding(Value):
    """Each pair is height, then width."""

    kernel: Pair
    stride: Pair
    dilation: Pair
    before: Pair
    """The padding above and to the left. The output's size implies the rest."""
    output: Pair

    @property
    def reach(self) -> Pair:
        """The size of the padded image."""
        height, width = (
            (self.output[i] - 1) * self.stride[i] + (self.kernel[i] - 1) * self.dilation[i] + 1
            for i in range(2)
        )
        return height, width

    @property
    def title(self) -> str:
        stride = f"s{self.stride[0]}" if self.stride != (1, 1) else ""
        return f"{self.kernel[0]}x{self.kernel[1]}{stride}"

    @property
    def skips_lines(self) -> bool:
        return (self.kernel[0] - 1) * self.dilation[0] + 1 < self.stride[0]

    def pads(self, height: int, width: int) -> bool:
        return self.before != (0, 0) or self.reach[0] > height or self.reach[1] > width

    def tap(self, axis: int, position: tirx.Expr, k: tirx.Expr) -> tirx.Expr:
        """Where in the padded image an output position reads for one element of the window."""
        return position * self.stride[axis] + k * self.dilation[axis]

    def read_padded(
        self,
        image: Reader,
        size: tuple[int, ...],
        position: tuple[tirx.Expr, ...],
        fill: float | tirx.Expr,
    ) -> tirx.Expr:
        """Read `image[n][h][w][c]`, of this height and width, at a position of the padded image."""
        n, h, w, c = position
        h, w = h - self.before[0], w - self.before[1]
        inside = tirx.all(h >= 0, h < size[0], w >= 0, w < size[1])
        outside = tirx.const(fill, "float32") if isinstance(fill, float) else fill
        return tirx.if_then_else(inside, image(n, h, w, c), outside)
