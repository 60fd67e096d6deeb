"""How a float32 tensor is stored in a narrower type, as terms of the kernels that use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.extract import terms
from tunemill.extract.calibration import Scales
from tunemill.extract.channels import Channels
from tunemill.extract.graph import KernelGraph
from tunemill.extract.terms import Term, apply
from tunemill.extract.views import View

Placement = Callable[[View], View | None]
"""Lays a number for each channel over a kernel's axes."""

_SMALLEST_SCALE = 1e-20


@dataclass(frozen=True)
class Bfloat16:
    channels: Channels
    dtype = BFLOAT16

    def encode(self, value: Term, place: Placement) -> Term | None:
        return Term("to_bfloat16", BFLOAT16, (value,))

    def decode(self, stored: View, view: View) -> Term | None:
        return Term("to_float32", "float32", (terms.read(stored),))


@dataclass(frozen=True)
class Bytes:
    """`value = scale * (byte - zero)`, with a scale and a zero point for each channel."""

    graph: KernelGraph
    channels: Channels
    dtype: str
    scales: Scales
    ceiling: float | None
    """Set if the tensor is a ReLU's: its largest value. Saturation then does the ReLU's work."""

    @cached_property
    def parameters(self) -> np.ndarray:
        """Each channel's scale, zero point and mean."""
        low, high, mean = self.scales.arrays()
        if len(low) != self.channels.count:  # another program of a dynamic model was observed
            envelope = low.min(), high.max(), 0
            low, high, mean = (np.full(self.channels.count, each) for each in envelope)
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        if self.ceiling is not None:
            low, high = np.zeros_like(low), np.minimum(high, self.ceiling)
        scale = np.maximum(high / 255 - low / 255, _SMALLEST_SCALE)
        return np.array([scale, np.rint(-low / scale) - self._shift, mean], np.float32)

    @property
    def _shift(self) -> int:
        return 128 * (self.dtype == "int8")

    def encode(self, value: Term, place: Placement) -> Term | None:
        scale, zero, _ = self.parameters
        # The half turns truncation into rounding.
        factor, offset = (
            place(self.graph.constant(x)) for x in (1 / scale, zero + self._shift + 0.5)
        )
        if factor is None or offset is None:
            return None
        if self.ceiling is not None and (relu := relu_of(value)):
            value = relu[0]
        scaled = apply("add", apply("multiply", value, terms.read(factor)), terms.read(offset))
        integer = Term("saturate", "int32", (scaled,))
        if self._shift:
            integer = apply("subtract", integer, terms.number(self._shift, "int32"))
        return Term("cast", self.dtype, (integer,))

    def decode(self, stored: View, view: View) -> Term | None:
        scale, zero = (
            self.channels.beside(view, self.graph.constant(x)) for x in self.parameters[:2]
        )
        if scale is None or zero is None:
            return None
        value = Term("to_float32", "float32", (terms.read(stored),))
        if self.ceiling is None or self._shift:
            value = apply("subtract", value, terms.read(zero))
        return apply("multiply", value, terms.read(scale))


Encoding = Bfloat16 | Bytes


def relu_of(value: Term) -> tuple[Term, float] | None:
    """If it is a ReLU, perhaps with an upper bound: the argument and that bound."""
    ceiling = np.inf
    if value.op == "at_most" and value.args[1].op == "constant":
        value, ceiling = value.args[0], float(value.args[1].value)
    from_zero = value.op == "relu" or (value.op == "at_least" and value.args[1].value == "0.0")
    return (value.args[0], ceiling) if from_zero and ceiling > 0 else None
