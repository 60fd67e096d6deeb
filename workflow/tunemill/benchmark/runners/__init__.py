"""The runtimes that can run a model, behind one interface. Each is imported only where it runs."""

import importlib

from tunemill.benchmark.runners.base import RunnerSpec, Settings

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
    module = RUNNERS[spec.runner.partition(":")[0]]
    return importlib.import_module(f"{__name__}.{module}").settings(spec)
