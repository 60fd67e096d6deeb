"""OpenVINO with the throughput hint and its model cache, and an infer request for each caller."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunemill.benchmark.serving.deployment import Bind, Concurrency


def switch_off_telemetry() -> None:
    """OpenVINO 2026 reports its import over the network; without this package it uses a stub."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def load(
    concurrency: Concurrency, file: Path, precision: dict[str, str], positions: Sequence[int]
) -> Bind:
    """`positions` are those of the inputs that the model uses."""
    switch_off_telemetry()
    import openvino

    properties = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "PERFORMANCE_HINT_NUM_REQUESTS": concurrency.callers,
        "INFERENCE_NUM_THREADS": concurrency.threads,
        "CACHE_DIR": str(file.with_suffix(".cache")),
    }
    compiled = openvino.Core().compile_model(file, "CPU", properties | precision)

    def bind(inputs: Sequence[Any]) -> Callable[[], Any]:
        request, arrays = compiled.create_infer_request(), [inputs[at] for at in positions]

        def call() -> list[Any]:
            request.infer(arrays, share_inputs=True, share_outputs=True)
            return [tensor.data for tensor in request.output_tensors]

        return call

    return bind
