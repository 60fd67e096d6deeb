"""OpenVINO in fp32, set up for latency, from PyTorch's own graph or from the ONNX file."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tunemill.benchmark.runners.base import Engine, RunnerSpec, Settings, private_copies, require
from tunemill.benchmark.runners.onnx_file import input_name, onnx_file
from tunemill.errors import ModelError


def import_openvino() -> ModuleType:
    # OpenVINO 2026 reports its import over the network; without this package it uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return require("openvino", "openvino")


class RequestEngine(Engine):
    def __init__(self, model: Any, spec: RunnerSpec) -> None:
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            # The default is bf16 wherever the processor has it.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": spec.target.threads,
            "NUM_STREAMS": 1,
        }
        compiled = import_openvino().Core().compile_model(model, "CPU", properties)
        self.names = [port.get_names() for port in compiled.inputs]
        self.request = compiled.create_infer_request()

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        arrays = private_copies(inputs)
        if len(self.names) < len(arrays):  # the ONNX reader drops inputs that nothing uses
            used = set().union(*self.names)
            arrays = [array for at, array in enumerate(arrays) if input_name(at) in used]
        return functools.partial(self.request.infer, arrays, share_inputs=True, share_outputs=True)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        call = self.bind(inputs)  # it owns the inputs, and an output may be a view of one
        call()
        return [tensor.data.copy() for tensor in self.request.output_tensors]


def settings(spec: RunnerSpec) -> Settings:
    if spec.on_gpu:
        raise ModelError("skipped", "OpenVINO does not run on CUDA devices")
    openvino = import_openvino()

    def from_pytorch() -> Engine:
        if (program := spec.exported.program()) is None:
            raise ModelError("fail_export", "OpenVINO needs a model that torch.export accepts")
        return RequestEngine(openvino.convert_model(program), spec)

    return {"from PyTorch": from_pytorch, "from ONNX": lambda: RequestEngine(onnx_file(spec), spec)}
