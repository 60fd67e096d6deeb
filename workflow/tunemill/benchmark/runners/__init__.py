"""The runtimes that can run a model, behind one interface. Each is imported only where it runs."""

import importlib
from collections.abc import Callable

from tunemill.benchmark.runners.base import Job, Settings

# The runner's name, and the module whose `settings(job)` builds it.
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


def find_runner(name: str) -> Callable[[Job], Settings]:
    """What follows a colon, as in `subgraph:inductor`, is for the module to read."""
    module = RUNNERS[name.partition(":")[0]]
    return importlib.import_module(f"{__name__}.{module}").settings
