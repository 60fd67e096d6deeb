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
    layers: dict[str, dict[str, str]]
    """Each submodule's class and declared constants, such as a stride. Empty for a program."""

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        is_program = isinstance(module, torch.fx.GraphModule)
        return cls(
            class_name=None if is_program else type(module).__name__,
            weights={name: _crc(each) for name, each in _weights(module).items()},
            layers={} if is_program else _layers(module),
        )

    def difference(self, module: nn.Module) -> str | None:
        """The end of a sentence about the bundle. Of weights on `meta`, only the names count."""
        if self.class_name not in (None, type(module).__name__):
            return f"was made from a {self.class_name}, and this is a {type(module).__name__}"
        own = _weights(module)
        for name, crc in self.weights.items():
            if name not in own or not (own[name].is_meta or _crc(own[name]) == crc):
                return f"was made from other weights than this model's, such as {name}"
        layers = _layers(module)
        for name, settings in self.layers.items():
            own_settings = layers.get(name, {"class": "nothing"})
            # Another version of torch may declare more or fewer constants.
            for key in (key for key in settings if key in own_settings):
                if settings[key] != own_settings[key]:
                    return (
                        f"was made from a model whose {name} has the {key} {settings[key]}, "
                        f"not {own_settings[key]}"
                    )
        # The export leaves off a pooler that the checkpoint lacks.
        more = (name for name in own if name not in self.weights and not name.startswith("pooler."))
        return next((f"was made from a model without {name}" for name in more), None)


def _layers(module: nn.Module) -> dict[str, dict[str, str]]:
    def settings(layer: nn.Module) -> dict[str, str]:
        names = () if "Dropout" in type(layer).__name__ else getattr(layer, "__constants__", ())
        values = {name: getattr(layer, name, None) for name in names}
        plain = (bool, int, float, str, tuple)
        constants = {name: repr(x) for name, x in values.items() if isinstance(x, plain)}
        return {"class": type(layer).__name__} | constants

    return {name: settings(layer) for name, layer in module.named_modules() if name}


def _weights(module: nn.Module) -> dict[str, torch.Tensor]:
    state = module.state_dict().items()
    return {name: x for name, x in state if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _crc(tensor: torch.Tensor) -> int:
    values = tensor.detach().cpu().to_dense().contiguous()
    return zlib.crc32(values.reshape(-1).view(torch.uint8).numpy())
