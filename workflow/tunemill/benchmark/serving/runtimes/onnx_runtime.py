"""One ONNX Runtime session for all callers, from a graph that was optimized offline."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunemill.benchmark.serving.deployment import Bind, Concurrency


def switch_off_telemetry() -> None:
    """ONNX Runtime 1.32 reports its use over the network unless this is set before it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(concurrency: Concurrency, file: Path, optimized: Path, names: Sequence[str]) -> Bind:
    """The first start writes `optimized`. `names` has one for each input, used or not."""
    switch_off_telemetry()
    import onnxruntime

    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    # The callers share the session's workers, and this count includes one caller.
    options.intra_op_num_threads = max(concurrency.threads - concurrency.callers, 0) + 1
    options.inter_op_num_threads = 1
    if optimized.exists():
        file, options.graph_optimization_level = optimized, levels.ORT_DISABLE_ALL
    else:
        options.graph_optimization_level = levels.ORT_ENABLE_ALL
        options.optimized_model_filepath = str(optimized)
        # Weights in a file of their own are mapped, and may exceed protobuf's 2 GB.
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{optimized.name}.data"
        )
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    used = {tensor.name for tensor in session.get_inputs()}
    outputs = [tensor.name for tensor in session.get_outputs()]

    def bind(inputs: Sequence[Any]) -> Callable[[], Any]:
        feed = {name: array for name, array in zip(names, inputs, strict=True) if name in used}
        return functools.partial(session.run, outputs, feed)

    return bind
