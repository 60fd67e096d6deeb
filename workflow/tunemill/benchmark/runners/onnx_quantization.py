"""An ONNX file in int8, by ONNX Runtime's own quantizer. Import ONNX Runtime before this."""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from tunemill.benchmark.precision import has_instruction
from tunemill.benchmark.runners.onnx_file import has_attention, input_name
from tunemill.targets.instructions import host_features

# The quantizer's default list also has sums and softmax, where a mask's huge values ruin the range.
_TRANSFORMER_OPERATORS = ["MatMul", "Gemm", "Conv", "Gather"]
# Not Conv, which is slower in dynamic int8 than in float32. Gemm becomes MatMul.
_DYNAMIC_OPERATORS = ["MatMul", "Gather"]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, calls: Sequence[Sequence[np.ndarray]], model: Path) -> None:
        graph = onnx.load(model, load_external_data=False).graph
        self._calls, self._used = calls, {each.name for each in graph.input}

    def __len__(self) -> int:
        return len(self._calls)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._next = iter(self._calls[start_index:end_index])

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (inputs := next(self._next, None)) is None:
            return None
        named = ((input_name(position), array) for position, array in enumerate(inputs))
        return {name: np.array(array) for name, array in named if name in self._used}


def quantize_static(source: Path, calls: Sequence[Sequence[np.ndarray]], method: str) -> Path:
    """In the QDQ format. `method` names a `CalibrationMethod`."""
    model, out = _preprocessed(source), source.with_suffix(f".{method}.onnx")
    is_transformer = has_attention(source)
    # One example at a time: the calibrator keeps every tensor of those that it reads together.
    options: dict[str, Any] = {"CalibStridedMinMax": 1}
    if is_transformer:
        # What reads a product's result is in float32, so rounding that would gain nothing.
        options |= {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    quantization.quantize_static(
        model,
        out,
        _Reader(calls, model),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=_TRANSFORMER_OPERATORS if is_transformer else None,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options=options,
        **_weight_options(),
    )
    return out


def quantize_dynamic(source: Path) -> Path:
    out = source.with_suffix(".dynamic.onnx")
    quantization.quantize_dynamic(
        _preprocessed(source), out, op_types_to_quantize=_DYNAMIC_OPERATORS, **_weight_options()
    )
    return out


def is_quantized(model: Path) -> bool:
    nodes = onnx.load(model, load_external_data=False).graph.node
    return any(node.op_type in ("DequantizeLinear", "MatMulInteger") for node in nodes)


def _weight_options() -> dict[str, Any]:
    # Without VNNI, x86 sums pairs of products in 16 bits, which overflow unless weights have 7.
    may_overflow = platform.machine() == "x86_64" and not has_instruction(host_features(), "int8")
    return {
        "weight_type": quantization.QuantType.QInt8,
        "per_channel": True,
        "reduce_range": may_overflow,
        "use_external_data_format": True,
    }


@functools.cache
def _preprocessed(source: Path) -> Path:
    out = source.with_suffix(".preprocessed.onnx")
    quantization.quant_pre_process(
        source,
        out,
        skip_symbolic_shape=True,  # every shape is static
        save_as_external_data=True,
        all_tensors_to_one_file=True,
        external_data_location=f"{out.name}.data",
    )
    # The quantizer transposes the weights of a Gemm, and then trips over their recorded shapes.
    model = onnx.load(out, load_external_data=False)
    del model.graph.value_info[:]
    onnx.save(model, out)
    return out
