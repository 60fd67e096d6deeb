"""`torch.compile` with Inductor."""

from typing import Any

import torch

from tunemill.benchmark.runners.base import RunnerSpec, Settings
from tunemill.benchmark.runners.eager import TorchEngine, load_module


def compiled(module: torch.nn.Module, on_gpu: bool) -> Any:
    from torch._inductor import config

    # Freezing makes the weights constants, which lets Inductor fold norms and prepack them.
    # Dynamo reads the flag too, so it cannot be given through `options`.
    config.freezing = True
    # A pool of compile workers would outlive the compilation and wake while others are timed.
    config.compile_threads = 1
    return torch.compile(module, dynamic=False, mode="reduce-overhead" if on_gpu else None)


def settings(spec: RunnerSpec) -> Settings:
    return {"freezing": lambda: TorchEngine(compiled(load_module(spec), spec.on_gpu), spec.on_gpu)}
