"""The share of a bundle's time that is spent in TVM, and not in PyTorch."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunemill.benchmark.kernels.in_model import kernels_of_call
from tunemill.benchmark.runners.base import private_copies
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.bundle.program import Step

_SECONDS = 1.0
_FEWEST_CALLS = 3
_MOST_CALLS = 100


def tvm_share(bundle: Path, inputs: Sequence[np.ndarray], threads: int) -> float:
    """Exactly 0 if no kernel runs, and exactly 1 if nothing stays in PyTorch."""
    if not kernels_of_call(bundle, [array.shape for array in inputs]):
        return 0.0
    if not BundleManifest.read(bundle / MANIFEST_FILE).fallback_ops:
        return 1.0
    from tunemill.runtime.graph import FlatFunction
    from tunemill.runtime.model import Model

    seconds: dict[str, float] = defaultdict(float)

    def timed(step: Step, run: FlatFunction) -> FlatFunction:
        def timed_run(values: Sequence[Any], as_torch: bool) -> list[Any]:
            started = time.perf_counter()
            outputs = run(values, as_torch)
            seconds[step.kind] += time.perf_counter() - started
            return outputs

        return timed_run

    model, copies = Model(bundle, threads, timed), private_copies(inputs)
    # Under TorchDynamo, all that lies between the TVM steps is the model's own Python code.
    runs_python = model.manifest.program.graph is None
    model.run(copies)
    shares: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(shares) < (_MOST_CALLS if time.perf_counter() < deadline else _FEWEST_CALLS):
        seconds.clear()
        started = time.perf_counter()
        model.run(copies)
        whole = time.perf_counter() - started if runs_python else seconds["tvm"] + seconds["torch"]
        shares.append(seconds["tvm"] / whole)
    return statistics.median(shares)
