"""The runtimes that can run a model, behind one interface. Each is imported only where it runs."""

import importlib
from types import ModuleType

from tunemill.benchmark.runners.base import RunnerSpec, Settings
from tunemill.config.benchmark import runtime_of

# The runner's name, and the module whose `settings(spec)` builds it.
RUNNERS = {
    "tvm": "bundle",
    "tvm_untuned": "bundle",
    "eager": "eager",
    "inductor": "inductor",
    "torchscript": "torchscript",
    "onnxruntime": "onnx_runtime",
    "openvino": "open_vino",
    "subgraph": "subgraph",
}


def settings_of(spec: RunnerSpec) -> Settings:
    """A name may go on after a colon, as in `subgraph:inductor`. The module reads that part."""
    return _module(spec).settings(spec)


def reduced_settings_of(spec: RunnerSpec) -> list[Settings]:
    """A peer's ways to run below float32, from the `reduced_settings(spec)` of its module.

    Each way is a series of settings, from the fastest to the most exact. The first of a series
    that keeps the quality stands for it.
    """
    if spec.precision == "float32" or spec.runner.endswith(":float32"):
        return []
    module = _module(spec)
    return module.reduced_settings(spec) if hasattr(module, "reduced_settings") else []


def _module(spec: RunnerSpec) -> ModuleType:
    return importlib.import_module(f"{__name__}.{RUNNERS[runtime_of(spec.runner)]}")
