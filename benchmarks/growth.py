"""How the time to import and compile grows with a model's graph."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from tunemill.compile.stage import extract_and_compile
from tunemill.config.target import TargetConfig
from tunemill.importer.stage import import_module
from tunemill.targets.resolve import resolve_target

Subject = tuple[nn.Module, torch.Tensor]


class Chain(nn.Module):
    """Each step reads its value several times, and has other constants than the rest."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in range(self.steps):
            x = (x * torch.sigmoid(x) + x / (step + 2)).clamp(-1, 1)
        return x


class Stack(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack(x.unbind(1)[::-1], 1)


def lstm(steps: int) -> Subject:
    layers = nn.LSTM(256, 256, num_layers=2, bidirectional=True, batch_first=True)
    return layers, torch.randn(1, steps, 256)


SUBJECTS: dict[str, tuple[Callable[[int], Subject], tuple[int, ...]]] = {
    "elementwise chain": (lambda steps: (Chain(steps), torch.randn(8, 64)), (20, 200)),
    "concatenation": (lambda parts: (Stack(), torch.randn(2, parts, 16)), (100, 1000)),
    "bidirectional LSTM, 2 x 256": (lstm, (48,)),
}


def seconds(model: nn.Module, x: torch.Tensor) -> tuple[float, float]:
    target = resolve_target(TargetConfig())
    with tempfile.TemporaryDirectory() as imported, tempfile.TemporaryDirectory() as bundle:
        start = time.perf_counter()
        import_module(model.eval(), (x,), Path(imported))
        middle = time.perf_counter()
        extract_and_compile(Path(imported), target, None, "auto", Path(bundle))
        return middle - start, time.perf_counter() - middle


def main() -> None:
    seconds(Chain(1), torch.randn(4))  # PyTorch loads much of itself at its first export
    for name, (make, sizes) in SUBJECTS.items():
        for size in sizes:
            importing, compiling = seconds(*make(size))
            print(f"{name}, {size}: export and import {importing:.1f} s, compile {compiling:.1f} s")


if __name__ == "__main__":
    main()
