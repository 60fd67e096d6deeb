"""A flat PyTorch module in bfloat16, whose inputs and outputs keep their types."""

from typing import Any

import torch
from torch import nn

from tunemill.benchmark.precision import has_instruction
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.targets.instructions import host_features

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def has_bfloat16(spec: RunnerSpec) -> bool:
    """PyTorch runs bfloat16 anywhere, but emulated it is far slower than float32."""
    if spec.on_gpu:
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    return has_instruction(host_features(), "bfloat16")


class InBfloat16(nn.Module):
    """Casts the module that it is given."""

    METHOD = "cast"

    def __init__(self, flat: nn.Module, spec: RunnerSpec) -> None:
        super().__init__()
        self.flat = self.convert(flat)
        self.types = [getattr(torch, each.dtype) for each in spec.exported.info.signature.outputs]

    def convert(self, flat: nn.Module) -> nn.Module:
        return flat.bfloat16()

    def compute(self, *inputs: torch.Tensor) -> Any:
        return self.flat(*(x.bfloat16() if x.is_floating_point() else x for x in inputs))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return [x.to(dtype) for x, dtype in zip(self.compute(*inputs), self.types, strict=True)]


class Autocast(InBfloat16):
    """Only products and convolutions are in bfloat16."""

    METHOD = "autocast"

    def __init__(self, flat: nn.Module, spec: RunnerSpec) -> None:
        super().__init__(flat, spec)
        self.device = "cuda" if spec.on_gpu else "cpu"

    def convert(self, flat: nn.Module) -> nn.Module:
        # Autocast would cast these weights again in every call.
        for module in flat.modules():
            if isinstance(module, _LAYERS):
                module.bfloat16()
        return flat

    def compute(self, *inputs: torch.Tensor) -> Any:
        with torch.autocast(self.device, torch.bfloat16):
            return self.flat(*inputs)


CONVERSIONS = {"cast to bfloat16": InBfloat16, "autocast to bfloat16": Autocast}
"""The faster comes first."""
