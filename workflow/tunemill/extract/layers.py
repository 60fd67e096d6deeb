"""Layers: the kernels that multiply or hold weights, and the number types that each can take."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from tunemill.backends.cpu.instructions import DotInstruction, dot_instructions
from tunemill.extract.calibration import LayerType
from tunemill.extract.channels import Channels
from tunemill.extract.embeddings import is_embedding, table_of
from tunemill.extract.fingerprints import fingerprint
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.views import Buffer, View
from tunemill.kernels.attention import Attention
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.expansion import Expansion
from tunemill.kernels.kernel import Precision
from tunemill.kernels.product import Product
from tunemill.targets.target import Cpu

TIED = "it reads the weights of the output layer that is tied to it"
_FEW_ROWS = 4
"""Up to here a product takes as long as reading its weights, whatever it multiplies in."""
_FEW_WEIGHTS = 4096
_DEEPEST_INT8 = (2**31 - 1) // (255 * 127)
"""A longer sum could overflow."""


class Option(NamedTuple):
    type: LayerType
    reason: str
    """Why the layer has no lower type. Empty if it is the one that was asked for."""


@dataclass(frozen=True)
class Layer:
    """One call. Calls that share their weights have one name, and so one type."""

    name: str
    node: Node
    cpu: Cpu
    tensor: str | None = None
    """The key of its input's scales, if it can multiply in int8."""
    channels: Channels | None = None
    tied: "Layer | None" = None
    """For an embedding: the output layer that has its table as weights."""

    @property
    def weight(self) -> View | None:
        """`[group][k][column]`. An embedding's columns are the rows of its table."""
        if is_embedding(self.node):
            return table_of(self.node).group([], [1], [0])
        right = self.node.operands[1]
        return right if right.is_constant and self.node.family is not Attention else None

    @property
    def input(self) -> View | None:
        return self.channels.matrix if self.channels else None

    @property
    def channel_of_row(self) -> np.ndarray:
        assert self.weight is not None
        return np.tile(self.channel_of_tap, self.weight.shape[1] // self.channel_of_tap.shape[1])

    @property
    def channel_of_tap(self) -> np.ndarray:
        """As `channel_of_row`, but a convolution's taps, which are all alike, come once."""
        assert self.channels is not None and self.weight is not None
        left, indices = self.node.operands[0], np.zeros(1, np.int64)
        for size, stride in (mode for axis in _reduced_axes(self.node) for mode in left.axes[axis]):
            indices = np.add.outer(indices, np.arange(size) * stride).reshape(-1)
        return self.channels.at(indices + left.offset).reshape(self.weight.shape[0], -1)

    @property
    def rows(self) -> int:
        """A tied embedding has those of its output layer, on which its options depend."""
        if self.tied:
            return self.tied.rows
        kernel = self.node.kernel
        return kernel.sizes[1] if isinstance(kernel, Product) else self.node.operands[0].shape[1]

    @property
    def multiplications(self) -> int:
        """Those that are done in the layer's type."""
        if self.node.family is Expansion:
            return self.rows * prod(self.node.operands[1].shape)
        return 0 if is_embedding(self.node) else self.node.kernel.flops // 2

    def instruction(self, precision: Precision) -> DotInstruction | None:
        return next(iter(dot_instructions(self.cpu, precision)), None)

    def options(self, precision: Precision) -> list[Option]:
        """The lowest first. The last is float32."""
        options, reason = [], ""
        if precision == "int8" and self.tied and self.tied.options("int8")[0].type == "int8":
            options.append(Option("int8", TIED))
        lowest: tuple[Precision, ...] = ("int8", "bfloat16", "float32")
        for each in lowest[lowest.index(precision) : -1]:
            obstacle = self._why_not(each)
            reason = "; ".join(dict.fromkeys(filter(None, (reason, obstacle))))
            if obstacle is None:
                options.append(Option("int8" if each == "int8" else "bfloat16", reason))
            elif not self._why_wide_weights and (each == "bfloat16" or self._why_not("bfloat16")):
                kind: LayerType = "int8 weights" if each == "int8" else "bfloat16 weights"
                options.append(Option(kind, reason))
        if reason and not options:
            reason = f"{reason}; {self._why_wide_weights}"
        return [*options, Option("float32", reason)]

    def can_take(self, kind: LayerType) -> bool:
        """Also in a type that is no option, because another would be as fast and more exact."""
        if kind == "int8" or kind == "bfloat16":
            return self._why_impossible(kind) is None
        return kind == "float32" or self._why_wide_weights is None

    def _why_not(self, precision: Precision) -> str | None:
        """What keeps it from multiplying in a type."""
        if not is_embedding(self.node) and self.rows <= _FEW_ROWS:
            return f"it has at most {_FEW_ROWS} rows"
        return self._why_impossible(precision)

    def _why_impossible(self, precision: Precision) -> str | None:
        if is_embedding(self.node):
            return "an embedding does not multiply"
        if precision == "int8" and self.node.family is Attention:
            return "attention has no int8 kernel"
        if precision == "int8" and (self.weight is None or self.node.operands[0].is_constant):
            return "int8 needs weights on its right side and data on its left"
        if precision == "int8" and self.weight and self.weight.shape[1] > _DEEPEST_INT8:
            return "its sums could overflow in int8"
        if self.instruction(precision) is None:
            return f"the processor has no {precision} dot product"
        return None

    @property
    def _why_wide_weights(self) -> str | None:
        """What keeps it from narrowing its weights alone."""
        kernel = self.node.kernel
        if self.weight is None:
            return "it has no weights"
        if prod(self.weight.shape) < _FEW_WEIGHTS:
            return f"it has fewer than {_FEW_WEIGHTS:,} weights"
        if isinstance(kernel, Convolution):
            sliding = kernel.sliding
            if (sliding.kernel, sliding.stride, kernel.sizes[0]) == ((3, 3), (1, 1), 1):
                return "Winograd's method, which is faster, needs float32 weights"
        if isinstance(kernel, Expansion) or (isinstance(kernel, Product) and kernel.diagonal > 1):
            return "its fused kernel cannot widen weights"
        return None


def _reduced_axes(node: Node) -> list[int]:
    """The axes of the left side that select a weight's group and row."""
    return [3] if node.family is Convolution else [0, 2]


def _is_layer(node: Node) -> bool:
    return isinstance(node.kernel, Product | Expansion | Attention) or is_embedding(node)


def name_layers(graph: KernelGraph, segment: str) -> dict[int, str]:
    """By their places in a graph that is not fused yet, so that no name depends on fusion."""
    # The programs of a dynamic model have the same layers, in segments that differ by a prefix.
    segment = re.sub(r"^p\d+_", "", segment)
    suffix = "" if segment == "tvm0" else f" in {segment}"
    counts: Counter[str] = Counter()
    by_weight: dict[object, str] = {}
    names = {}
    for place, node in enumerate(graph.nodes):
        if not _is_layer(node):
            continue
        weight = node.operands[0 if is_embedding(node) else 1]
        if (key := weight if weight.is_constant else node) not in by_weight:
            module = node.modules[0] or "forward"
            counts[module] += 1
            by_weight[key] = module + (f"#{counts[module]}" if counts[module] > 1 else "") + suffix
        names[place] = by_weight[key]
    return names


def find_layers(
    graph: KernelGraph, names: Mapping[int, str], cpu: Cpu, weights: Sequence[np.ndarray]
) -> list[Layer]:
    nodes = filter(_is_layer, graph.nodes)
    layers = [Layer(names[min(node.origins & names.keys())], node, cpu) for node in nodes]
    channels: dict[Buffer, Channels] = {}
    # Layers that read one buffer share its scales. So do all the inputs of shared weights, which
    # are then quantized once.
    groups: dict[Buffer | str, dict[Buffer | str, None]] = {}
    for layer in filter(lambda each: each.can_take("int8"), layers):
        left = layer.node.operands[0]
        own = Channels.of(left, _reduced_axes(layer.node))
        channels[left.buffer] = channels.get(left.buffer, own).common(own)
        group = groups.setdefault(layer.name, {layer.name: None})
        if (other := groups.setdefault(left.buffer, group)) is not group:
            other |= group
            groups |= dict.fromkeys(group, other)
        other[left.buffer] = None

    def with_input(layer: Layer) -> Layer:
        first, buffer = next(iter(groups[layer.name])), layer.node.operands[0].buffer
        return replace(layer, tensor=str(first), channels=channels[buffer])

    layers = [with_input(each) if each.can_take("int8") else each for each in layers]
    return [_with_tie(each, layers, weights) for each in layers]


def _with_tie(layer: Layer, layers: Sequence[Layer], weights: Sequence[np.ndarray]) -> Layer:
    if not is_embedding(layer.node) or (table := layer.weight) is None:
        return layer
    products = [
        other
        for other in layers
        if other.node.family is Product
        and (weight := other.weight)
        and weight.shape == table.shape
        and fingerprint(weight, weights) == fingerprint(table, weights)
    ]
    tied = max(products, key=lambda product: product.rows, default=None)
    return replace(layer, tied=tied, tensor=tied.tensor) if tied else layer
