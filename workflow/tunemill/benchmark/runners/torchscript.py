"""A traced and frozen TorchScript module."""

import warnings

import torch

from tunemill.benchmark.runners.base import RunnerSpec, Settings
from tunemill.benchmark.runners.eager import TorchEngine, load_module
from tunemill.benchmark.serving.deployment import Deployment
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


class ScriptEngine(TorchEngine):
    def __init__(self, spec: RunnerSpec, optimizer: str) -> None:
        self._optimizer = optimizer
        traced = trace(spec)
        super().__init__(getattr(torch.jit, optimizer)(traced), spec.on_gpu)
        self.describe(traced)

    def deploy(self, spec: RunnerSpec) -> Deployment:
        """What `optimize_for_inference` makes cannot be saved, so the server optimizes."""
        file = spec.scratch / f"{spec.runner}.pt"
        torch.jit.save(self.module, file)
        options = {"file": file, "mode": self.mode.__name__, "script_optimizer": self._optimizer}
        return Deployment("pytorch", options, operators_from=spec.operators_from)


def settings(spec: RunnerSpec) -> Settings:
    return {
        "frozen": lambda: ScriptEngine(spec, "freeze"),
        "optimized for inference": lambda: ScriptEngine(spec, "optimize_for_inference"),
    }
