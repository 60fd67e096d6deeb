"""Convolutions: a product whose rows are the output's pixels, or Winograd's method.

The direct variants pad the image once, in the order in which it is stored, and then run the
product's loop nest with the window and the channels as its reduction.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import te, tirx

from tunemill.backends.cpu import tiles
from tunemill.backends.cpu.nest import PARALLEL_WORK, Nest, lanes
from tunemill.kernels.access import unravel
from tunemill.kernels.kernel import Choice, Knobs, dimensions
from tunemill.kernels.product import Product, panel_width
from tunemill.kernels.sliding import Sliding
from tunemill.kernels.winograd import TILE_SIZES, Winograd, is_winograd
from tunemill.targets.target import Cpu

_MOST_VARIANTS = 6


class Convolution(Product):
    """The operands are `image[n][h][w][c]` and `weight[group][(kh, kw, c)][column]`."""

    FAMILY = "convolution"

    interleaved: bool = True
    sliding: Sliding

    @property
    def title(self) -> str:
        groups, _, _, columns = self.sizes
        sizes = dimensions(*self.sliding.output, self.operands[0].shape[3], groups * columns)
        return f"conv{self.sliding.title}_{sizes}{self.epilogue.suffix}"

    @property
    def run(self) -> int:
        return self.operands[0].shape[3] // self.sizes[0]

    @property
    def _channels_last(self) -> bool:
        channels = self.operands[0].axes[3]
        return bool(channels) and channels[-1][1] == 1

    def _winograd(self, variant: str) -> Winograd | None:
        if not is_winograd(variant):
            return None
        size = int(variant.removeprefix("winograd").partition("_")[0])
        return Winograd(self.operands[0], self.sliding, self.sizes[3], size, panel_width(variant))

    def variants(self, cpu: Cpu) -> tuple[str, ...]:
        direct = super().variants(cpu)
        groups, rows, depth, columns = self.sizes
        image, weight = self.operands
        window = (self.sliding.kernel, self.sliding.stride, self.sliding.dilation)
        if window != ((3, 3), (1, 1), (1, 1)) or groups > 1 or not weight.constant:
            return direct
        if not self._channels_last or min(image.shape[3], columns) < lanes(cpu):
            return direct
        streaming = 4 * depth * columns / tiles.MEMORY_BYTES_PER_CYCLE
        cycles = {
            name: max(
                depth * tiles.product_cycles(rows, columns, panel_width(name), cpu), streaming
            )
            for name in direct[:2]
        }
        for size in TILE_SIZES:
            count = Winograd(image, self.sliding, columns, size, lanes(cpu)).count
            for width in tiles.width_choices(count, columns, cpu)[:2]:
                plan = Winograd(image, self.sliding, columns, size, width)
                cycles[f"winograd{size}_panel{width}"] = plan.cycles(cpu)
        ranked = sorted(cycles, key=cycles.__getitem__)[: _MOST_VARIANTS - 1]
        return tuple(dict.fromkeys([*ranked, direct[0]]))

    def pack(self, variant: str, index: int, array: np.ndarray) -> np.ndarray:
        if index == 1 and (winograd := self._winograd(variant)):
            return winograd.pack(array)
        return super().pack(variant, index, array)

    def direct_tensors(self, variant: str) -> list[te.Tensor] | None:
        if winograd := self._winograd(variant):
            return winograd.direct_tensors(self.epilogue, skips_filler=self.diagonal > 1)
        return super().direct_tensors(variant)

    def tensors(self, variant: str, skips_filler: bool = False) -> list[te.Tensor]:
        if winograd := self._winograd(variant):
            return winograd.tensors(self.epilogue)
        access, sliding = self.operands[0], self.sliding
        batch, _, _, channels = access.shape
        per_group = channels // self.sizes[0]
        image = access.placeholder("image")
        order = (0, 1, 2, 3) if self._channels_last else (0, 3, 1, 2)
        shape = (batch, *sliding.reach, channels)

        def pad(*stored: tirx.Expr) -> tirx.Expr:
            position = tuple(stored[order.index(axis)] for axis in range(4))
            return sliding.read_padded(
                partial(access.read, image), access.shape[1:3], position, 0.0
            )

        padded = te.compute([shape[axis] for axis in order], pad, "padded")

        def read(group: tirx.Expr, row: tirx.Expr, ks: Sequence[tirx.Expr]) -> tirx.Expr:
            n, h, w = unravel(row, [batch, *sliding.output])
            channel = group * per_group + ks[2]
            position = (n, sliding.tap(0, h, ks[0]), sliding.tap(1, w, ks[1]), channel)
            return padded(*(position[axis] for axis in order))

        depths = [*sliding.kernel, per_group]
        return [image, *self.multiply(read, depths, panel_width(variant), skips_filler)]

    def knobs(self, variant: str, cpu: Cpu) -> Knobs:
        if winograd := self._winograd(variant):
            return winograd.knobs(cpu)
        return super().knobs(variant, cpu)

    def schedule(self, nest: Nest, variant: str, choice: Choice) -> None:
        if winograd := self._winograd(variant):
            winograd.schedule(nest, choice)
            return
        super().schedule(nest, variant, choice)
        large = self.operands[0].size > PARALLEL_WORK
        if self._channels_last:
            n, h, _, c = nest.loops("padded")
            nest.parallel(n, h, enabled=large)
            nest.vectorize(c)
        else:
            n, c, h, _ = nest.loops("padded")
            nest.sch.reorder(h, c)
            nest.parallel(n, h, enabled=large)
