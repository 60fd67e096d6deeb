"""Variants. The tuner and the report read them too, so this module needs neither TVM nor torch."""

import re
from dataclasses import asdict, dataclass
from typing import Self

_METHODS = ("winograd", "strassen", "rotated")


@dataclass(frozen=True)
class Variant:
    """One of a kernel's workloads. They give the same outputs, but may pack weights differently.

    Files hold its name, such as `plain`, `panel64` or `winograd4_panel32`.
    """

    winograd: int = 0
    """The side of an output tile in Winograd's method; 0 for the direct method."""
    strassen: int = 0
    """How many times Strassen's method halves a product."""
    panel: int = 0
    """The columns in one panel of packed weights; 0 if the kernel has no panels."""
    rotated: int = 0
    """The channels in a group, where a grouped convolution rotates them within a vector."""

    def __str__(self) -> str:
        return "_".join(f"{key}{size}" for key, size in asdict(self).items() if size) or "plain"

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(**{key: int(size) for key, size in re.findall(r"([a-z]+)(\d+)", name)})

    @property
    def method(self) -> str:
        return next((each for each in _METHODS if getattr(self, each)), "direct")

    @property
    def may_be_default(self) -> bool:
        """If not, it is compiled only where tuning found it faster and the weights suit it."""
        return not self.strassen

    @property
    def can_beat_peak(self) -> bool:
        """Whether it does fewer multiplications than the kernel's `flops` counts."""
        return self.method in ("winograd", "strassen")
