"""Pooling over windows of a fixed or an adaptive size."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tvm import relax

from tunemill.importer.builder import Unsupported
from tunemill.importer.converters.reductions import average, extreme
from tunemill.importer.converters.registry import AtenCall, aten, converts, per_axis
from tunemill.importer.converters.resize import resample
from tunemill.importer.tensor import Tensor

POOLED_AXES = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
    aten.avg_pool2d.default: 2,
    aten.avg_pool3d.default: 3,
}


@dataclass(frozen=True)
class _Window:
    """Along one axis."""

    size: int
    stride: int
    dilation: int = 1
    before: int = 0
    after: int = 0


def _windows(
    call: AtenCall, x: Tensor, size: list[int], stride: list[int], padding: list[int], dilation: Any
) -> list[_Window]:
    """`ceil_mode` becomes padding at the end: TVM and PyTorch disagree about the last window."""
    rank = POOLED_AXES[call.node.target]
    settings = (per_axis(each, rank) for each in (size, stride or size, dilation, padding))
    windows = []
    for axis, (width, step, gap, before) in enumerate(zip(*settings, strict=True), start=-rank):
        end = (call.shape[axis] - 1) * step + gap * (width - 1) + 1
        windows.append(_Window(width, step, gap, before, max(before, end - before - x.shape[axis])))
    return windows


def _pool(op: Any, x: Tensor, windows: list[_Window], **options: Any) -> Tensor:
    """Over the last axes: three of them are pooled as the last two, then the one before."""
    *outer, height, width = x.shape
    rows, columns = windows[-2:]
    pooled = x.reshape(math.prod(outer[:-1]), outer[-1], height, width).apply(
        op,
        pool_size=(rows.size, columns.size),
        strides=(rows.stride, columns.stride),
        dilation=(rows.dilation, columns.dilation),
        padding=(rows.before, columns.before, rows.after, columns.after),
        **options,
    )
    plane = pooled.shape[2:]
    if len(windows) == 2:
        return pooled.reshape(*outer, *plane)
    pooled = _pool(op, pooled.reshape(*outer, -1), [windows[0], _Window(1, 1)], **options)
    return pooled.reshape(*pooled.shape[:-1], *plane)


@converts(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    call: AtenCall,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    windows = _windows(call, x, size, stride, padding, dilation)
    return _pool(relax.op.nn.max_pool2d, x.widened(), windows)


@converts(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(
    call: AtenCall,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("it averages integers")
    x, windows = x.widened(), _windows(call, x, size, stride, padding, 1)
    overhangs = any(window.after > window.before for window in windows)
    if divisor is None and not (overhangs and count_include_pad):
        return _pool(relax.op.nn.avg_pool2d, x, windows, count_include_pad=count_include_pad)
    # Pooling ones in PyTorch gives the factor between its divisor and a plain mean's.
    ones = torch.ones(1, *x.shape[-len(windows) :], dtype=x.dtype)
    ratio = call.node.target(ones, size, stride, padding, ceil_mode, count_include_pad, divisor)
    pooled = _pool(relax.op.nn.avg_pool2d, x, windows, count_include_pad=False)
    return pooled * call.builder.constant(ratio[0], literal=True)


def _adaptive_windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


@converts(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(call: AtenCall, x: Tensor, counts: list[int]) -> Tensor:
    x, axes = x.widened(), list(range(x.ndim - len(counts), x.ndim))
    if x.shape == call.shape:
        return x
    if all(count == 1 for count in counts):
        return average(x, axes)
    if all(x.shape[axis] % call.shape[axis] == 0 for axis in axes):
        widths = (x.shape[axis] // call.shape[axis] for axis in axes)
        return _pool(relax.op.nn.avg_pool2d, x, [_Window(width, width) for width in widths])
    for axis in axes:
        shares = torch.zeros(call.shape[axis], x.shape[axis], dtype=x.dtype)
        for row, window in enumerate(_adaptive_windows(x.shape[axis], call.shape[axis])):
            shares[row, window.start : window.stop] = 1 / len(window)
        x = resample(x, axis, shares)
    return x


@converts(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(call: AtenCall, x: Tensor, counts: list[int]) -> Tensor:
    x = x.widened()
    for axis in range(x.ndim - len(counts), x.ndim):
        windows = _adaptive_windows(x.shape[axis], call.shape[axis])
        taps = range(max(len(window) for window in windows))
        # A shorter window reads its last element again, which changes no maximum.
        reads = torch.tensor(
            [[window[min(tap, len(window) - 1)] for tap in taps] for window in windows]
        )
        largest = extreme(x.take(reads, axis), [axis + 1], largest=True)
        x = largest.reshape(*x.shape[:axis], len(windows), *x.shape[axis + 1 :])
    return x
