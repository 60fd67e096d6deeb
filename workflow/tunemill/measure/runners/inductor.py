"""`torch.compile` with Inductor."""

import torch

from tunemill.measure.runners.base import Engine, Job, Settings
from tunemill.measure.runners.eager import TorchEngine, load_module


def settings(job: Job) -> Settings:
    def build() -> Engine:
        from torch._inductor import config

        # Freezing makes the weights constants, which lets Inductor fold norms and prepack them.
        # Dynamo reads the flag too, so it cannot be given through `options`.
        config.freezing = True
        # A pool of compile workers would outlive the compilation and wake while others are timed.
        config.compile_threads = 1
        mode = "reduce-overhead" if job.on_gpu else None
        return TorchEngine(torch.compile(load_module(job), dynamic=False, mode=mode), job.on_gpu)

    return {"freezing": build}
