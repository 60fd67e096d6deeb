"""Which elements of a buffer share a scale.

A product can fold a scale into its weights if the scale changes only along its reduction. So a
channel is made of those digits of an element's index that no row of any reader changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Self

import numpy as np

from tunemill.extract.views import Buffer, View, coalesce, inverse
from tunemill.kernels.access import Mode


@dataclass(frozen=True)
class Channels:
    buffer: Buffer
    digits: tuple[Mode, ...]
    """The outermost first. The digit `(size, stride)` of an index is `index // stride % size`."""

    @classmethod
    def of(cls, view: View, along: Sequence[int]) -> Self:
        """For a reader whose axes other than `along` are its rows."""
        rows = [mode for i, axis in enumerate(view.axes) if i not in along for mode in axis]
        moving = sorted((mode for i in along for mode in view.axes[i]), key=lambda mode: -mode[1])
        digits, outer = [], view.buffer.size
        for size, stride in coalesce(mode for mode in moving if mode[1]):
            above = [step for _, step in view.modes if step >= stride]
            below = sum((count - 1) * step for count, step in view.modes if step < stride)
            if any(n % stride for n in (outer, *above)) or view.offset % stride + below >= stride:
                continue
            steps = (step for _, step in rows if step >= stride)
            if (size := gcd(size, *(step // stride for step in (outer, *steps)))) > 1:
                digits.append((size, stride))
                outer = stride
        # More than two are the patches of a planar image, where a scale for each plane will do.
        return cls(view.buffer, tuple(digits if len(digits) <= 2 else digits[:1]))

    def common(self, other: "Channels") -> "Channels":
        return Channels(self.buffer, tuple(digit for digit in self.digits if digit in other.digits))

    @property
    def count(self) -> int:
        return prod(size for size, _ in self.digits)

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The channels of these elements of the buffer."""
        channels = np.zeros_like(indices)
        for size, stride in self.digits:
            channels = channels * size + indices // stride % size
        return channels

    @property
    def _gaps(self) -> list[Mode]:
        """What lies outside the first digit, between the digits, and inside the last."""
        tops = [self.buffer.size, *(stride for _, stride in self.digits)]
        bottoms = [*(size * stride for size, stride in self.digits), 1]
        return [(top // bottom, bottom) for top, bottom in zip(tops, bottoms, strict=True)]

    @property
    def matrix(self) -> View:
        """The buffer as `[channel][everything else]`."""
        return View(self.buffer, 0, (coalesce(self.digits), coalesce(self._gaps)))

    def spread(self, vector: View) -> View:
        """A number for each channel, seen as one for each element. Each mode is an axis."""
        modes, left = [(self._gaps[0][0], 0)], self.count
        for (size, _), (gap, _) in zip(self.digits, self._gaps[1:], strict=True):
            left //= size
            modes += [(size, left), (gap, 0)]
        return View(vector.buffer, 0, tuple((mode,) for mode in coalesce(modes)) or ((),))

    def beside(self, view: View, vector: View) -> View | None:
        """The same, for each element of a view. None where no strides can express it."""
        order = view.storage_order()
        stored = view.permute(order)
        spread = self.spread(vector).reshape(stored.shape) if stored.is_whole else None
        return spread and spread.permute(inverse(order))
