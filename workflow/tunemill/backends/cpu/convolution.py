"""Direct convolution. It pads the image once, in the order in which it is stored, and then runs
the product's loop nest with the window and the channels as its reduction.
"""

from collections.abc import Sequence

from tvm import te, tirx

from tunemill.backends.cpu import tiles
from tunemill.backends.cpu.implementation import Choice
from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest
from tunemill.backends.cpu.product import CpuProduct
from tunemill.kernels.access import unravel
from tunemill.kernels.convolution import Convolution


class DirectConvolution(CpuProduct):
    KERNEL = Convolution
    kernel: Convolution

    @property
    def run(self) -> int:
        return self.kernel.operands[0].shape[3] // self.sizes[0]

    def cycles(self) -> float:
        _, rows, depth, columns = self.sizes
        return tiles.streamed_cycles(rows, depth, columns, self.variant.panel, self.cpu)

    def tensors(self, skips_filler: bool = False) -> list[te.Tensor]:
        access, sliding = self.kernel.operands[0], self.kernel.sliding
        batch, _, _, channels = access.shape
        per_group = channels // self.sizes[0]
        image = access.placeholder("image")
        order = (0, 1, 2, 3) if self.kernel.channels_last else (0, 3, 1, 2)
        shape = (batch, *sliding.reach, channels)

        def pad(*stored: tirx.Expr) -> tirx.Expr:
            return self.kernel.read_padded(image, *(stored[order.index(axis)] for axis in range(4)))

        padded = te.compute([shape[axis] for axis in order], pad, "padded")

        def read(group: tirx.Expr, row: tirx.Expr, ks: Sequence[tirx.Expr]) -> tirx.Expr:
            n, h, w = unravel(row, [batch, *sliding.output])
            channel = group * per_group + ks[2]
            position = (n, sliding.tap(0, h, ks[0]), sliding.tap(1, w, ks[1]), channel)
            return padded(*(position[axis] for axis in order))

        depths = [*sliding.kernel, per_group]
        return [image, *self.multiply(read, depths, skips_filler)]

    def schedule(self, nest: Nest, choice: Choice) -> None:
        super().schedule(nest, choice)
        large = self.kernel.operands[0].size > PARALLEL_WORK
        if self.kernel.channels_last:
            n, h, _, c = nest.loops("padded")
            nest.parallel(n, h, enabled=large)
            nest.vectorize(c)
        else:
            n, c, h, _ = nest.loops("padded")
            nest.sch.reorder(h, c)
            nest.parallel(n, h, enabled=large)
