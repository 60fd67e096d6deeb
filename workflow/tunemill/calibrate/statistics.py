"""What the calibration examples show of a tensor, channel by channel."""

import numpy as np


class ChannelStatistics:
    """Infinities and NaN count as zeros, which every range holds anyway."""

    def __init__(self, channels: int) -> None:
        self.calls = 0
        self.count = 0
        """The values seen in each channel."""
        self.reach = np.zeros((2, channels))
        """How far the values went below zero, and above it."""
        self.second_reach = np.zeros((2, channels))
        """The same without the one call that went furthest."""
        self._sums = np.zeros((2, channels))

    def add(self, values: np.ndarray) -> None:
        """One call's `values[position][channel]`."""
        reach = np.stack([-values.min(0), values.max(0)])
        if not np.isfinite(reach).all():
            return self.add(np.nan_to_num(values, posinf=0, neginf=0))
        self.second_reach = np.maximum(self.second_reach, np.minimum(self.reach, reach))
        self.reach = np.maximum(self.reach, reach)
        wide = values.astype(np.float64)
        self._sums += wide.sum(0), np.einsum("pc,pc->c", wide, wide)
        self.count += len(values)
        self.calls += 1

    @property
    def mean(self) -> np.ndarray:
        return self._sums[0] / self.count

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self._sums[1] / self.count - self.mean**2, 0)
