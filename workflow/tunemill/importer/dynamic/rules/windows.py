"""Convolution and pooling. Padding is filled with what the operator assumes beyond the border."""

from typing import Any

from tunemill.importer.converters.pooling import POOLED_AXES
from tunemill.importer.dynamic import layouts
from tunemill.importer.dynamic.emitter import Padded
from tunemill.importer.dynamic.layouts import Layout
from tunemill.importer.dynamic.rules.reductions import extreme
from tunemill.importer.dynamic.rules.registry import PaddedCall, Results, pads
from tunemill.importer.dynamic.symbols import Unpaddable
from tunemill.importer.graph import aten

_STRETCH_WITH_THE_IMAGE = {
    **dict.fromkeys((aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default), 2),
    **dict.fromkeys((aten._adaptive_avg_pool3d.default, aten.adaptive_max_pool3d.default), 3),
    **dict.fromkeys((aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec), 2),
    **dict.fromkeys((aten.upsample_bicubic2d.vec, aten.upsample_nearest2d.default), 2),
    **dict.fromkeys((aten.upsample_nearest1d.vec, aten.upsample_linear1d.vec), 1),
    **dict.fromkeys((aten.upsample_nearest3d.vec, aten.upsample_trilinear3d.vec), 3),
}


def _slide(call: PaddedCall, x: Padded, spatial: int, border: Any) -> Layout:
    """The result's spatial axes. Even a window that ends at the border needs the mask, since
    Winograd's transform spreads an element over its whole tile."""
    axes = range(-spatial, 0)
    for axis in axes:
        layouts.require_plain(x.layout[axis])
    call.args[0] = call.emitter.masked(x, axes, border)
    return tuple(map(call.new_axis, axes))


@pads(aten.convolution.default)
def convolution(call: PaddedCall, x: Padded, weight: Padded, *_: Any) -> Padded:
    layouts.require_fixed(x.layout[1], *weight.layout)
    return call.result((x.layout[0], call.new_axis(1), *_slide(call, x, x.ndim - 2, 0)))


@pads(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(call: PaddedCall, x: Padded, *_: Any) -> Results:
    spatial = POOLED_AXES[call.target]
    image = _slide(call, x, spatial, extreme(x.dtype, lowest=True))
    return call.results((*x.layout[:-spatial], *image))


@pads(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(
    call: PaddedCall, x: Padded, window: Any, strides: Any, padding: Any, *more: Any
) -> Any:
    rounds_up, counts_border, _ = more
    spatial = POOLED_AXES[call.target]
    divisor_varies = rounds_up or (any(padding) and not counts_border)
    if divisor_varies and layouts.dimensions_of(x.layout[-spatial:]):
        raise Unpaddable("divides by less at the border of a dynamic axis")
    return call.result((*x.layout[:-spatial], *_slide(call, x, spatial, 0)))


@pads(*_STRETCH_WITH_THE_IMAGE)
def resample(call: PaddedCall, x: Padded, *_: Any) -> Any:
    """Only the batch may be dynamic."""
    spatial = _STRETCH_WITH_THE_IMAGE[call.target]
    layouts.require_fixed(*x.layout[-spatial:])
    layout = (*x.layout[:-spatial], *map(call.new_axis, range(-spatial, 0)))
    return call.result(layout) if len(call.shapes) == 1 else call.results(layout, layout)
