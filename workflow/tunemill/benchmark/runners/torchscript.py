"""A traced and frozen TorchScript module."""

import warnings

import torch

from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings
from tunemill.benchmark.runners.eager import TorchEngine, load_module
from tunemill.errors import ModelError

# A user who asks for this runner knows that TorchScript is deprecated.
warnings.filterwarnings("ignore", r"`torch\.jit\..*` is deprecated", FutureWarning)


def trace(spec: RunnerSpec) -> torch.nn.Module:
    if not hasattr(torch.jit, "trace"):
        raise ModelError(
            "skipped", f"PyTorch {torch.__version__} has no TorchScript; 2.14 is known to have it"
        )
    module, device = load_module(spec), "cuda" if spec.on_gpu else "cpu"
    inputs = tuple(tensor.to(device) for tensor in spec.exported.cases()[0].inputs)
    with torch.no_grad():
        # The accuracy gate checks the trace on other inputs, which is the stronger test.
        return torch.jit.trace(module, inputs, check_trace=False)


def settings(spec: RunnerSpec) -> Settings:
    def engine(optimizer: str) -> Engine:
        traced = trace(spec)
        optimized = TorchEngine(getattr(torch.jit, optimizer)(traced), spec.on_gpu)
        optimized.describe(traced)
        return optimized

    return {
        "frozen": lambda: engine("freeze"),
        "optimized for inference": lambda: engine("optimize_for_inference"),
    }
