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
    parameters: dict[str, int]
    """The CRC-32 of each."""

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        is_program = isinstance(module, torch.fx.GraphModule)
        return cls(
            class_name=None if is_program else type(module).__name__,
            parameters={name: _crc(each) for name, each in module.named_parameters()},
        )

    def difference(self, module: nn.Module) -> str | None:
        """The end of a sentence about the bundle. A module without weights has only its class."""
        if self.class_name not in (None, type(module).__name__):
            return f"was made from a {self.class_name}, and this is a {type(module).__name__}"
        if any(each.is_meta for each in module.parameters()):
            return None
        own = set(map(_crc, module.parameters()))
        other = next((name for name, crc in self.parameters.items() if crc not in own), None)
        return other and f"was made from other weights than this model's, such as {other}"


def _crc(parameter: torch.Tensor) -> int:
    values = parameter.detach().cpu().to_dense().contiguous()
    return zlib.crc32(values.reshape(-1).view(torch.uint8).numpy())
