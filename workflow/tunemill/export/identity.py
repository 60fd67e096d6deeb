"""Which PyTorch model a bundle was made from, so that it stands in for no other."""

import zlib
from typing import Self

import torch
from torch import nn

from tunemill.support.records import Record

IDENTITY_FILE = "identity.json"


class Identity(Record):
    FORMAT = "tunemill-identity"

    class_name: str | None
    """None for a saved program, which has lost its class."""
    weights: dict[str, int]
    """The CRC-32 of each floating-point tensor in its state dict."""

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        is_program = isinstance(module, torch.fx.GraphModule)
        return cls(
            class_name=None if is_program else type(module).__name__,
            weights={name: _crc(each) for name, each in _weights(module).items()},
        )

    def difference(self, module: nn.Module) -> str | None:
        """The end of a sentence about the bundle. Of weights on `meta`, only the names count."""
        if self.class_name not in (None, type(module).__name__):
            return f"was made from a {self.class_name}, and this is a {type(module).__name__}"
        own = _weights(module)
        for name, crc in self.weights.items():
            if name not in own or not (own[name].is_meta or _crc(own[name]) == crc):
                return f"was made from other weights than this model's, such as {name}"
        # The export leaves off a pooler that the checkpoint lacks.
        more = (name for name in own if name not in self.weights and not name.startswith("pooler."))
        return next((f"was made from a model without {name}" for name in more), None)


def _weights(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict().items()
    return {name: x for name, x in state if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _crc(tensor: torch.Tensor) -> int:
    values = tensor.detach().cpu().to_dense().contiguous()
    return zlib.crc32(values.reshape(-1).view(torch.uint8).numpy())
