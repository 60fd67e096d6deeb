"""TVM 0.27 imports torch wherever it is installed, which takes three times as long as TVM does."""

import gc
import importlib
import sys


def import_tvm_without_torch() -> None:
    """For a process that hands TVM no torch tensors. Torch can still be imported afterwards."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    gc.disable()  # nearly all that the import makes stays, so collecting it only takes time
    try:
        importlib.import_module("tvm")
    finally:
        del sys.modules["torch"]
        gc.freeze()
        gc.enable()
