"""ONNX Runtime with every graph optimization, and with its fused attention if that helps."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tunemill.benchmark.runners.base import (
    Engine,
    RunnerSpec,
    SavedEngine,
    Settings,
    private_copies,
    require,
)
from tunemill.benchmark.runners.onnx_file import has_attention, input_name, onnx_file
from tunemill.benchmark.serving.deployment import Deployment
from tunemill.benchmark.serving.runtimes.onnx_runtime import switch_off_telemetry
from tunemill.errors import ModelError

_CUDA = "CUDAExecutionProvider"
# The first opset with an Attention operator. The default one writes attention as separate
# operators, which neither ONNX Runtime 1.32 nor its transformer optimizer fuses again.
_ATTENTION_OPSET = 23
# A histogram of every tensor takes about a second for each call of a model like resnet50.
_PERCENTILE_CALLS = 32


def import_onnxruntime() -> ModuleType:
    switch_off_telemetry()
    return require("onnxruntime", "onnxruntime")


class SessionEngine(SavedEngine):
    def __init__(self, path: Path, spec: RunnerSpec) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = spec.target.threads
        options.inter_op_num_threads = 1
        provider = (_CUDA, {"use_tf32": "0"}) if spec.on_gpu else "CPUExecutionProvider"
        self._new_session = functools.partial(
            onnxruntime.InferenceSession, path, options, providers=[provider]
        )
        self._path = path
        super().__init__([path, path.with_name(f"{path.name}.data")])
        if spec.on_gpu and _CUDA not in self.model.get_providers():
            raise ModelError("skipped", "ONNX Runtime could not start its CUDA provider")

    def _load(self) -> Any:
        return self._new_session()

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        used = {tensor.name for tensor in self.model.get_inputs()}
        arrays = {input_name(at): array for at, array in enumerate(private_copies(inputs))}
        feed = {name: array for name, array in arrays.items() if name in used}
        names = [tensor.name for tensor in self.model.get_outputs()]
        return functools.partial(self.model.run, names, feed)

    def deploy(self, spec: RunnerSpec) -> Deployment:
        options = {
            "file": self._path,
            "optimized": spec.scratch / f"{spec.runner} optimized.onnx",
            "names": list(map(input_name, range(len(spec.inputs)))),
        }
        return Deployment("onnx_runtime", options, has_cache=True)


def settings(spec: RunnerSpec) -> Settings:
    onnxruntime = import_onnxruntime()
    if spec.on_gpu and _CUDA not in onnxruntime.get_available_providers():
        raise ModelError("skipped", "this ONNX Runtime has no CUDA; install onnxruntime-gpu")
    path = onnx_file(spec)
    found: Settings = {"all graph optimizations": lambda: SessionEngine(path, spec)}
    if has_attention(path):
        found["fused attention"] = lambda: SessionEngine(onnx_file(spec, _ATTENTION_OPSET), spec)
    return found


def reduced_settings(spec: RunnerSpec) -> list[Settings]:
    """ONNX Runtime has no bfloat16 on x86, and its int8 is for CPUs."""
    if spec.precision != "int8" or spec.on_gpu:
        return []
    import_onnxruntime()
    path = onnx_file(spec)
    from tunemill.benchmark.runners import onnx_quantization as int8

    def engine(quantized: Path) -> Engine:
        if not int8.is_quantized(quantized):
            raise ModelError("skipped", "it found nothing to quantize")
        session = SessionEngine(quantized, spec)
        session.precision = "int8"
        return session

    def static(method: str, calls: Sequence[Any]) -> Engine:
        return engine(int8.quantize_static(path, calls, method))

    def dynamic(opset: int | None) -> Engine:
        return engine(int8.quantize_dynamic(onnx_file(spec, opset)))

    calls = spec.calibration_calls
    found: list[Settings] = [
        {
            "static quantization": lambda: static("MinMax", calls),
            "static quantization by percentiles": lambda: static(
                "Percentile", calls[:_PERCENTILE_CALLS]
            ),
        },
        {"dynamic quantization": lambda: dynamic(None)},
    ]
    if has_attention(path):
        found.append({"dynamic quantization, fused attention": lambda: dynamic(_ATTENTION_OPSET)})
    return found
