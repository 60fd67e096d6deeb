"""Winograd's method for convolutions with stride 2, whose even and odd pixels meet other taps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import te, tirx

from tunemill.backends.cpu.implementation import Choice, Knobs
from tunemill.backends.cpu.nest import Nest, unique
from tunemill.backends.cpu.transforms import Transforms, cook_toom, strided
from tunemill.backends.cpu.winograd import WinogradConvolution
from tunemill.kernels.sliding import Reader


class StridedWinograd(WinogradConvolution):
    """3x3: (2 m + 1)^2 products for each m x m tile, with (m + 2)^2 different weights."""

    PRECISIONS = ("float32",)
    WINDOWS = ((3, 3),)
    STRIDE = 2

    @property
    def transforms(self) -> Transforms:
        return strided(self.variant.winograd)

    def cycles(self) -> float:
        """It spreads four times the pixels, so its larger tiles leave the cache."""
        return super().cycles() * (1 + 0.02 * self.variant.winograd**2)


class PhasedWinograd(WinogradConvolution):
    """A wide window over few channels, as a stem has. Each 2x2 pixels become the channels of one,
    which leaves a 4x4 convolution without stride."""

    PRECISIONS = ("float32",)
    WINDOWS = ((7, 7), (8, 8))
    STRIDE = 2
    SIZES = (2, 3)

    @property
    def _fills_vectors(self) -> bool:
        return 2 * self.channels >= self.cpu.lanes and self.kernel.diagonal == 1

    @property
    def transforms(self) -> Transforms:
        return cook_toom(self.variant.winograd, 4)

    @property
    def channels(self) -> int:
        return 4 * super().channels

    def _taps(self, array: np.ndarray) -> np.ndarray:
        side = self.kernel.sliding.kernel[0]
        window = np.zeros((8, 8, super().channels, self.columns), np.float32)
        window[:side, :side] = array.reshape(side, side, -1, self.columns)
        return window.reshape(4, 2, 4, 2, -1, self.columns).transpose(0, 2, 4, 1, 3, 5)

    def _tap_at(self, r: tirx.Expr, s: tirx.Expr, c: tirx.Expr) -> Sequence[tirx.Expr]:
        return r // 2, s // 2, c * 4 + r % 2 * 2 + s % 2

    def _tile_reader(self, image: te.Tensor) -> tuple[Reader, int]:
        (batch, down, across), size = self.grid, self.variant.winograd
        read = partial(self.kernel.read_padded, image)

        def phase(n: tirx.Expr, h: tirx.Expr, w: tirx.Expr, c: tirx.Expr) -> tirx.Expr:
            return read(n, 2 * h + c // 2 % 2, 2 * w + c % 2, c // 4)

        shape = (batch, down * size + 3, across * size + 3, self.channels)
        return te.compute(shape, phase, "phases"), size

    def knobs(self) -> Knobs:
        """The products are so short that their sums should stay in the first-level cache."""
        knobs = super().knobs()
        height = knobs["rows_and_block"][0][0]
        small = [
            (height, height * n) for n in (3, 1, 6) if height * n * self.cpu.threads < self.count
        ]
        small = [(height, block) for height, block in small if not self._splits_badly(block)]
        tilings = unique(*small, *knobs["rows_and_block"][:2])
        return knobs | {"rows_and_block": tilings, "prefetch": (False,)}

    def schedule(self, nest: Nest, choice: Choice) -> None:
        super().schedule(nest, choice)
        n, h, _, c = nest.loops("phases")
        nest.parallel(n, h)
        nest.unroll(nest.split(c, 4)[1])
