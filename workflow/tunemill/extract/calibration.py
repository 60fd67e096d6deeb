"""What the calibrate stage decides, and extract applies: each layer's type, and the scales."""

from base64 import b64decode, b64encode
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from tunemill.config.quality import Precision
from tunemill.support.records import Record, Value

if TYPE_CHECKING:  # the Snakefile reads this module, and must not load NumPy
    import numpy as np

CALIBRATION_FILE = "calibration.json"

LayerType = Literal["float32", "bfloat16 weights", "bfloat16", "int8 weights", "int8"]
"""With `weights`, only they are stored in that type, and the layer multiplies in float32."""


class LayerChoice(Value):
    type: LayerType
    reason: str
    multiplications: int
    tensor: str | None = None
    """The key of its input's scales."""
    identity: str = ""
    """A digest of its weights, by which the `torch.compile` backend finds it."""


class Scales(Value):
    """For each channel of a tensor: the values that its 256 integers span, and its mean.

    Each field is the base64 of float32 numbers.
    """

    low: str
    high: str
    mean: str

    @classmethod
    def of(cls, low: "np.ndarray", high: "np.ndarray", mean: "np.ndarray") -> Self:
        arrays = {"low": low, "high": high, "mean": mean}
        return cls(**{k: b64encode(v.astype("<f4").tobytes()).decode() for k, v in arrays.items()})

    def arrays(self) -> "list[np.ndarray]":
        import numpy as np

        return [np.frombuffer(b64decode(text), "<f4") for text in (self.low, self.high, self.mean)]


class Calibration(Record):
    FORMAT = "tunemill-calibration"

    precision: Precision = "float32"
    """The one that was asked for. With float32, no layer loses anything by its type."""
    quality: float | None = None
    """On the calibration examples. The gate's figure, on other examples, is the one to quote."""
    is_real: bool = False
    """Whether the examples were the user's `data`."""
    layers: dict[str, LayerChoice] = Field(default_factory=dict)
    """By name, in the order in which they run. A layer that is not here stays in float32."""
    scales: dict[str, Scales] = Field(default_factory=dict)
    """By the name of the first layer that reads the tensor. See also `key_for`."""


def key_for(tensor: str, channels: int) -> str:
    """Of the inputs that share scales, those with another number of channels have their own."""
    return f"{tensor}\n{channels}"
