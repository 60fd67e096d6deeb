"""Squeeze-and-excitation: a factor for each channel moves from a large image to small weights."""

from dataclasses import replace

from tunemill.extract import terms
from tunemill.extract.fusion import with_fewest_axes
from tunemill.extract.graph import KernelGraph, Node
from tunemill.extract.rewrites import Rewrite
from tunemill.extract.views import View
from tunemill.targets.target import Cpu

_DEFAULT_FROM = 3
"""The weights are scaled and then packed, so by default they must be this many times smaller."""


def scale_weights(graph: KernelGraph, scaling: Node, product: Node, _: Cpu) -> Rewrite | None:
    """`(image * factors) @ weight` becomes `image @ (factors * weight)`."""
    if not (scaling.is_elementwise and product.is_batched_product):
        return None
    left, weight = product.operands
    (groups, rows, _depth), columns = left.shape, weight.shape[2]
    readers = [view for view in product.views if view.buffer == scaling.outputs[0]]
    if readers != [left] or not weight.is_constant or groups > 1 or rows < columns:
        return None
    if {left.dtype, weight.dtype} != {"float32"} or not (parts := _parts(scaling, left, weight)):
        return None
    image, factors = parts
    term = terms.apply("multiply", terms.read(weight), terms.read(factors))
    scaled = graph.allocate(weight.shape, "float32")
    small = with_fewest_axes(scaling.changed([], {"epilogue": term}, shape=weight.shape))
    new = replace(small, outputs=(scaled.buffer,)), product.changed([image, scaled], {})
    return Rewrite("scaled weights", (scaling, product), new, rows >= _DEFAULT_FROM * columns)


def _parts(scaling: Node, left: View, weight: View) -> tuple[View, View] | None:
    """The image as the product's left side, and the factors as its right side."""
    term = scaling.epilogue
    views = [each.view.reshape(left.shape) for each in term.args if each.view]
    if not (left.is_whole and term.op == "multiply" and len(views) == 2):
        return None
    if views[0] is None or views[1] is None:
        return None
    image, factors = sorted((views[0], views[1]), key=lambda view: -view.footprint)
    if not image.is_whole or any(stride for _, stride in factors.axes[1]):
        return None
    return image, factors.group([0], [2], []).broadcast(weight.shape)
