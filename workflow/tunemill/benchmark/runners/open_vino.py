"""OpenVINO set up for latency, from PyTorch's own graph or from the ONNX file."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tunemill.benchmark.runners.base import (
    RunnerSpec,
    SavedEngine,
    Settings,
    private_copies,
    require,
)
from tunemill.benchmark.runners.onnx_file import input_name, onnx_file
from tunemill.benchmark.serving.deployment import Deployment
from tunemill.benchmark.serving.runtimes.open_vino import switch_off_telemetry
from tunemill.errors import ModelError


def import_openvino() -> ModuleType:
    switch_off_telemetry()
    return require("openvino", "openvino")


def import_nncf() -> ModuleType:
    import_openvino()
    os.environ["NNCF_CI"] = "1"  # switches its telemetry off
    nncf = require("nncf", "nncf")
    nncf.set_log_level(logging.WARNING)
    return nncf


class RequestEngine(SavedEngine):
    def __init__(self, model: Any, spec: RunnerSpec, name: str, hint: str | None = "f32") -> None:
        """Without a `hint`, floating-point layers take the default: bfloat16 where there is any."""
        self._xml = spec.scratch / f"{spec.runner} {name}.xml"
        import_openvino().save_model(model, self._xml, compress_to_fp16=False)
        self._precision_hint = {"INFERENCE_PRECISION_HINT": hint} if hint else {}
        self._properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": spec.target.threads,
            "NUM_STREAMS": 1,
        } | self._precision_hint
        super().__init__([self._xml, self._xml.with_suffix(".bin")])
        if hint is None and any(map(_is_int8_weight, model.get_ops())):
            self.precision = "int8"
        elif hint != "f32" and "bf16" in self._compiled_types():
            self.precision = "bfloat16"

    def _load(self) -> Any:
        compiled = import_openvino().Core().compile_model(self._xml, "CPU", self._properties)
        return compiled.create_infer_request()

    def bind(self, inputs: Sequence[Any]) -> Callable[[], Any]:
        arrays = _used(self.model.model_inputs, private_copies(inputs))
        return functools.partial(self.model.infer, arrays, share_inputs=True, share_outputs=True)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        call = self.bind(inputs)  # it owns the inputs, and an output may be a view of one
        call()
        return [tensor.data.copy() for tensor in self.model.output_tensors]

    def deploy(self, spec: RunnerSpec) -> Deployment:
        positions = _used(self.model.model_inputs, range(len(spec.inputs)))
        options = {"file": self._xml, "precision": self._precision_hint, "positions": positions}
        return Deployment("open_vino", options, has_cache=True)

    def _compiled_types(self) -> set[str]:
        nodes = self.model.get_compiled_model().get_runtime_model().get_ops()
        return {node.get_rt_info()["runtimePrecision"].astype(str) for node in nodes}


def _is_int8_weight(node: Any) -> bool:
    is_constant = node.get_type_name() == "Constant"
    return is_constant and node.get_element_type().get_type_name() in ("i8", "u8")


def _used(ports: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The ONNX reader drops inputs that nothing uses."""
    if len(ports) == len(inputs):
        return list(inputs)
    names = set().union(*(port.get_names() for port in ports))
    return [each for at, each in enumerate(inputs) if input_name(at) in names]


def _from_pytorch(spec: RunnerSpec) -> Any:
    if (program := spec.exported.program()) is None:
        raise ModelError("fail_export", "OpenVINO needs a model that torch.export accepts")
    model = import_openvino().convert_model(program)
    # The converter leaves every shape dynamic, and static ones run faster.
    model.reshape({position: list(array.shape) for position, array in enumerate(spec.inputs)})
    return model


def _from_onnx(spec: RunnerSpec) -> Any:
    return import_openvino().Core().read_model(onnx_file(spec))


_SOURCES = {"from PyTorch": _from_pytorch, "from ONNX": _from_onnx}


def _check_runs(spec: RunnerSpec) -> None:
    if spec.on_gpu:
        raise ModelError("skipped", "OpenVINO does not run on CUDA devices")
    import_openvino()


def settings(spec: RunnerSpec) -> Settings:
    _check_runs(spec)

    def build(source: str) -> RequestEngine:
        return RequestEngine(_SOURCES[source](spec), spec, source)

    return {source: functools.partial(build, source) for source in _SOURCES}


def reduced_settings(spec: RunnerSpec) -> list[Settings]:
    _check_runs(spec)
    capabilities = import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if spec.precision == "bfloat16" and "BF16" not in capabilities:
        return []
    # PyTorch's graph keeps attention as one operator, so ONNX is only for what it cannot give.
    try:
        source, model = "from PyTorch", _from_pytorch(spec)
    except Exception as error:
        print(f"{spec.runner}, from PyTorch: {error}", flush=True)
        source, model = "from ONNX", _from_onnx(spec)
    series: Settings = {}

    def add(name: str, transform: Callable[[], Any], hint: str | None = None) -> None:
        series[f"{name}, {source}"] = lambda: RequestEngine(transform(), spec, name, hint)

    if spec.precision == "int8":
        if _has_attention(model):
            add("NNCF for transformers", lambda: _quantized(model, spec, "TRANSFORMER", "MIXED"))
            add("NNCF weights only", lambda: import_nncf().compress_weights(model.clone()))
        else:
            add("NNCF", lambda: _quantized(model, spec, None, "PERFORMANCE"))
            add("NNCF mixed preset", lambda: _quantized(model, spec, None, "MIXED"))
    if "BF16" in capabilities:
        add("bfloat16", lambda: model, "bf16")
    return [series]


def _has_attention(model: Any) -> bool:
    operators = [node.get_type_name() for node in model.get_ordered_ops()]
    if "ScaledDotProductAttention" in operators:
        return True
    return "Softmax" in operators and "MatMul" in operators[operators.index("Softmax") :]


def _quantized(model: Any, spec: RunnerSpec, model_type: str | None, preset: str) -> Any:
    nncf, calls = import_nncf(), spec.calibration_calls
    return nncf.quantize(
        model,
        nncf.Dataset(calls, lambda inputs: _used(model.inputs, private_copies(inputs))),
        subset_size=len(calls),
        model_type=model_type and nncf.ModelType[model_type],
        preset=nncf.QuantizationPreset[preset],
    )
