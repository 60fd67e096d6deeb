"""For `dtype: bfloat16`: the layers whose factors are bfloat16 numbers already take that type.

Their products are exact and are summed in float32, as PyTorch's are, so no examples are needed.
"""

import numpy as np

from tunemill.calibrate.model import InterpretedModel, LayerCall
from tunemill.extract.calibration import Calibration, LayerChoice
from tunemill.extract.graph import KernelGraph
from tunemill.extract.layers import Option
from tunemill.extract.views import Buffer
from tunemill.kernels.pointwise import Pointwise

_MOVING_STEPS = {"result", "operand", "cast"}


def lossless_types(model: InterpretedModel) -> Calibration:
    inexact = {
        call.layer.name
        for call in model.calls
        if not _holds_bfloat16(call.fused.graph, call.layer.node.operands[0].buffer)
    }
    layers = {}
    for name, call in model.layers.items():
        kind, reason = _option(call, has_exact_inputs=name not in inexact)
        count = model.multiplications[name]
        layers[name] = LayerChoice(type=kind, reason=reason, multiplications=count)
    return Calibration(layers=layers)


def _option(call: LayerCall, has_exact_inputs: bool) -> Option:
    if (weight := call.weight()) is None:
        return Option("float32", "it has no weights, and `precision` is float32")
    if (weight.view(np.uint32) & 0xFFFF).any():
        return Option("float32", "its weights are not bfloat16 numbers")
    kind, reason = call.layer.options("bfloat16")[0]
    if kind == "bfloat16" and not has_exact_inputs:
        kind = "bfloat16 weights" if call.layer.can_take("bfloat16 weights") else "float32"
        return Option(kind, "its inputs are not bfloat16 numbers")
    return Option(kind, reason or "its weights and inputs are bfloat16 numbers already")


def _holds_bfloat16(graph: KernelGraph, buffer: Buffer) -> bool:
    """Whether its elements were only widened and moved since they were in that type."""
    if buffer.dtype == "bfloat16":
        return True
    node = next((node for node in graph.nodes if buffer in node.outputs), None)
    if node is None or not isinstance(node.kernel, Pointwise):
        return False
    return (
        node.kernel.fill in (None, "0.0")
        and all(step.op in _MOVING_STEPS for step in node.kernel.epilogue.steps)
        and all(_holds_bfloat16(graph, view.buffer) for view in node.views)
    )
