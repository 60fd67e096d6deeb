"""ONNX Runtime with every graph optimization, and with its fused attention if that helps."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings, private_copies, require
from tunemill.benchmark.runners.onnx_file import input_name, onnx_file
from tunemill.errors import ModelError

_CUDA = "CUDAExecutionProvider"
# The first opset with an Attention operator. The default one writes attention as separate
# operators, which neither ONNX Runtime 1.32 nor its transformer optimizer fuses again.
_ATTENTION_OPSET = 23


def import_onnxruntime() -> ModuleType:
    # ONNX Runtime 1.32 reports its use over the network unless this is set before it loads.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return require("onnxruntime", "onnxruntime")


class SessionEngine(Engine):
    def __init__(self, path: Path, spec: RunnerSpec) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = spec.target.threads
        options.inter_op_num_threads = 1
        provider = (_CUDA, {"use_tf32": "0"}) if spec.on_gpu else "CPUExecutionProvider"
        self.session = onnxruntime.InferenceSession(path, options, providers=[provider])
        if spec.on_gpu and _CUDA not in self.session.get_providers():
            raise ModelError("skipped", "ONNX Runtime could not start its CUDA provider")

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        used = {tensor.name for tensor in self.session.get_inputs()}
        arrays = {input_name(at): array for at, array in enumerate(private_copies(inputs))}
        feed = {name: array for name, array in arrays.items() if name in used}
        names = [tensor.name for tensor in self.session.get_outputs()]
        return functools.partial(self.session.run, names, feed)


def settings(spec: RunnerSpec) -> Settings:
    onnxruntime = import_onnxruntime()
    if spec.on_gpu and _CUDA not in onnxruntime.get_available_providers():
        raise ModelError("skipped", "this ONNX Runtime has no CUDA; install onnxruntime-gpu")
    path = onnx_file(spec)
    found: Settings = {"all graph optimizations": lambda: SessionEngine(path, spec)}
    if _has_attention(path):
        found["fused attention"] = lambda: SessionEngine(onnx_file(spec, _ATTENTION_OPSET), spec)
    return found


def _has_attention(path: Path) -> bool:
    import onnx

    operators = {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}
    return {"Softmax", "MatMul"} <= operators
