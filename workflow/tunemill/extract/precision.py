"""Give each layer its number type: narrow its weights, and ask for its inputs in that type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.errors import ModelError
from tunemill.extract import terms
from tunemill.extract.calibration import Calibration, LayerChoice, LayerType, key_for
from tunemill.extract.channels import Channels
from tunemill.extract.embeddings import is_embedding, table_of, with_narrow_table
from tunemill.extract.encodings import Bfloat16, Bytes
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.layers import Layer
from tunemill.extract.narrowing import Narrowing
from tunemill.extract.terms import Term, apply
from tunemill.extract.views import Computed, Quantized, View, coalesce
from tunemill.kernels.attention import Attention
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.product import Product

_WEIGHT_LIMIT = 127
_TABLE_TYPES = ("int8", "int8 weights", "bfloat16 weights", "float32")
"""The least exact first. An int8 layer's weights have its input's scales folded in."""


def apply_types(graph: KernelGraph, layers: Sequence[Layer], calibration: Calibration) -> None:
    types = _Types(graph, calibration)
    for layer in layers:
        # All programs of a dynamic model take one type, and so share the packed weights.
        if choice := calibration.layers.get(layer.name):
            if is_embedding(layer.node):
                types.set_type(layer, table_type(layer, calibration.layers))
            elif layer.can_take(choice.type):
                types.set_type(layer, choice.type)
    types.narrowing.finish()


def table_type(embedding: Layer, choices: Mapping[str, LayerChoice]) -> LayerType:
    """An embedding takes its tied layer's weights, if they are at least as exact as it needs.

    A calibration without that layer measures the embedding's own error, so its choice holds.
    """
    tied, chosen = embedding.tied, choices[embedding.name].type
    if tied and (output := choices.get(tied.name)):
        theirs = output.type if tied.can_take(output.type) else "float32"
        theirs = "bfloat16 weights" if theirs == "bfloat16" else theirs
        chosen = max(chosen, theirs, key=_TABLE_TYPES.index)
    if chosen == "int8":
        if tied and tied.can_take("int8"):
            return chosen
        chosen = "int8 weights"
    return chosen if embedding.can_take(chosen) else "float32"


class _Types:
    def __init__(self, graph: KernelGraph, calibration: Calibration) -> None:
        self.graph, self.calibration, self.narrowing = graph, calibration, Narrowing(graph)
        self._constant = cache(graph.allocate)
        self._inputs: dict[tuple[Any, ...], View] = {}

    def set_type(self, layer: Layer, kind: LayerType) -> None:
        place, node = self.narrowing.places[layer.node], layer.node
        if kind == "float32":
            return
        if is_embedding(node):
            node = self._embedding(layer, kind)
        elif kind == "bfloat16 weights":
            node = node.changed([node.operands[0], self._bfloat16(node.operands[1])], {})
        elif kind == "bfloat16":
            operands = list(node.operands)
            for index, view in enumerate(operands[: 3 if node.family is Attention else 2]):
                if view.is_constant:
                    operands[index] = self._bfloat16(view)
                else:
                    self.narrowing.want(place, index, Bfloat16(Channels(view.buffer, ())))
            node = node.changed(operands, {}, precision="bfloat16")
        else:
            node = self._int8(layer, weights_only=kind == "int8 weights")
            self.narrowing.to_fold.add(place)
        self.graph.nodes[place] = node

    def _bfloat16(self, view: View) -> View:
        return self._constant(view.shape, BFLOAT16, Computed("to_bfloat16", (view,)))

    def _quantized(self, matrix: View, limit: int, inputs: View | None = None) -> list[View]:
        """The integers, and the scales and offsets as `[group][1][column]`."""
        groups, _, columns = matrix.shape
        parts: Any = [("integers", "int8"), ("scales", "float32"), ("offsets", "float32")]
        shapes = [matrix.shape, (groups, 1, columns), (groups, 1, columns)]
        return [
            self._constant(shape, dtype, Quantized(part, matrix, limit, inputs))
            for shape, (part, dtype) in zip(shapes, parts, strict=True)
        ]

    def _embedding(self, layer: Layer, kind: LayerType) -> Node:
        if kind == "bfloat16 weights":
            return with_narrow_table(layer.node, self._bfloat16(table_of(layer.node)))
        assert layer.weight is not None
        if kind == "int8":
            assert layer.tied is not None
            encoding = self._bytes(layer.tied, self.calibration.layers[layer.name].tensor)
            _, (integers, scales, _) = self._for_bytes(layer.tied, layer.weight, encoding)
            folded = encoding.parameters[0, layer.tied.channel_of_row[0]]
            factors = [scales.group([2]), self.graph.constant(1 / folded)]
        else:
            integers, scales, _ = self._quantized(layer.weight, _WEIGHT_LIMIT)
            factors = [scales.group([2])]
        return with_narrow_table(layer.node, integers.group([2], [1]), *factors)

    def _for_bytes(self, layer: Layer, weight: View, encoding: Bytes) -> tuple[int, list[View]]:
        """The weights' limit and their `_quantized`, with the scales of the input folded in."""
        per_row = encoding.parameters[:, layer.channel_of_tap]
        key = (per_row.tobytes(), per_row.shape, weight.shape)
        if key not in self._inputs:
            view = self.graph.constant(per_row)
            taps = (weight.shape[1] // per_row.shape[2], 0)
            axes = (*view.axes[:2], coalesce([taps, *view.axes[2]]))
            self._inputs[key] = replace(view, axes=axes)
        instruction = layer.instruction("int8")
        assert instruction is not None
        limit = instruction.weight_limit
        return limit, self._quantized(weight, limit, self._inputs[key])

    def _int8(self, layer: Layer, weights_only: bool) -> Node:
        node = layer.node
        left, weight, *others = node.operands
        if weights_only:
            integers, scales, offsets = self._quantized(weight, _WEIGHT_LIMIT)
            fields: dict[str, Any] = {"weight_limit": _WEIGHT_LIMIT}
            result = terms.result()
        else:
            encoding = self._bytes(layer, self.calibration.layers[layer.name].tensor)
            self.narrowing.want(self.narrowing.places[node], 0, encoding)
            limit, (integers, scales, offsets) = self._for_bytes(layer, weight, encoding)
            if node.family is Convolution:
                zeros = encoding.parameters[1, layer.channel_of_tap]
                others = [self.graph.constant(zeros.reshape(-1).astype(encoding.dtype))]
            fields = {"weight_limit": limit, "precision": "int8"}
            result = Term("to_float32", "float32", (terms.result("int32"),))

        def per_column(view: View) -> Term:
            if node.family is Expansion:
                return terms.read(view.broadcast((1, layer.rows, weight.shape[2])))
            assert isinstance(node.kernel, Product)
            order = (1, 0, 2) if node.kernel.interleaved else (0, 1, 2)
            return terms.read(view.permute(order).broadcast(node.shape))

        value = apply("multiply", result, per_column(scales))
        value = value if weights_only else apply("add", value, per_column(offsets))
        name = "expansion" if node.family is Expansion else "epilogue"
        expression = node.expressions[name].rewritten(lambda x: value if x.op == "result" else x)
        return node.changed([left, integers, *others], {name: expression}, **fields)

    def _bytes(self, layer: Layer, tensor: str | None) -> Bytes:
        """`tensor` is the calibration's key for the layer's input."""
        instruction = layer.instruction("int8")
        assert layer.channels is not None and instruction is not None
        buffer, dtype = layer.channels.buffer, instruction.activations
        if isinstance(known := self.narrowing.encodings.get(buffer, {}).get(dtype), Bytes):
            return known
        tensor = tensor or str(layer.tensor)
        known_scales = self.calibration.scales
        scales = known_scales.get(key_for(tensor, layer.channels.count), known_scales.get(tensor))
        if scales is None:
            raise ModelError("fail_build", f"the int8 layer {layer.name} has no scales; calibrate")
        return Bytes(self.graph, layer.channels, dtype, scales, self.narrowing.ceiling(buffer))
