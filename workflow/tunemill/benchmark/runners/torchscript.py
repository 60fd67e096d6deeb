"""A traced and frozen TorchScript module."""

import warnings

import torch

from tunemill.benchmark.runners.base import Engine, Job, Settings
from tunemill.benchmark.runners.eager import TorchEngine, load_module
from tunemill.errors import ModelError
from tunemill.export.exported import Exported

# Whoever asks for this runner knows that.
warnings.filterwarnings("ignore", r"`torch\.jit\..*` is deprecated", FutureWarning)


def trace(job: Job) -> torch.nn.Module:
    if not hasattr(torch.jit, "trace"):
        raise ModelError(
            "skipped", f"PyTorch {torch.__version__} has no TorchScript; 2.14 is known to have it"
        )
    inputs = Exported(job.export).cases()[0].inputs
    device = "cuda" if job.on_gpu else "cpu"
    module = load_module(job)
    with torch.no_grad():
        # The accuracy gate checks the trace on other inputs, which is the stronger test.
        return torch.jit.trace(
            module, tuple(tensor.to(device) for tensor in inputs), check_trace=False
        )


def settings(job: Job) -> Settings:
    def frozen() -> Engine:
        return TorchEngine(torch.jit.freeze(trace(job)), job.on_gpu)

    def optimized() -> Engine:
        return TorchEngine(torch.jit.optimize_for_inference(trace(job)), job.on_gpu)

    return {"frozen": frozen, "optimized for inference": optimized}
