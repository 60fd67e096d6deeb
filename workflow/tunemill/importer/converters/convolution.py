"""Every convolution becomes a plain two-dimensional one, for which there are tuned kernels."""

import itertools

import torch
from tvm import relax

from tunemill.importer.converters.norms import per_channel
from tunemill.importer.converters.registry import AtenCall, aten, converts, per_axis
from tunemill.importer.tensor import Tensor


@converts(aten.convolution.default)
def convolution(
    call: AtenCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    x, weight = x.widened(), weight.widened()
    rank = x.ndim - 2
    strides, padding, dilation = (per_axis(each, rank) for each in (strides, padding, dilation))
    if transposed:
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        x = _spread(x, strides, padding, per_axis(output_padding, rank), reach)
        weight = _mirrored(weight, groups)
        strides, padding = [1] * rank, [0] * rank
    convolve = {1: _conv1d, 2: _conv2d, 3: _conv3d}[rank]
    result = convolve(x, weight, strides, padding, dilation, groups)
    return result if bias is None else result + per_channel(bias, result)


def _conv2d(
    x: Tensor, w: Tensor, strides: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    return x.apply(
        relax.op.nn.conv2d, w, strides=strides, padding=padding, dilation=dilation, groups=groups
    )


def _conv1d(
    x: Tensor, w: Tensor, strides: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    x, w = (side.reshape(*side.shape[:2], 1, -1) for side in (x, w))
    result = _conv2d(x, w, [1, *strides], [0, *padding], [1, *dilation], groups)
    return result.reshape(*result.shape[:2], -1)


def _conv3d(
    x: Tensor, w: Tensor, strides: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    """Each output plane is an image of the batch, whose channels are the planes that it reads."""
    x = x.pad([(padding[0], padding[0]), (0, 0), (0, 0)])
    batch, _, depth, height, width = x.shape
    reach = dilation[0] * (w.shape[2] - 1) + 1
    windows = torch.arange(depth).unfold(0, reach, strides[0])[:, :: dilation[0]]
    planes = x.take(windows, 2).permute(0, 2, 1, 3, 4, 5)
    images = planes.reshape(batch * len(windows), -1, height, width)
    w = w.reshape(w.shape[0], -1, *w.shape[3:])
    result = _conv2d(images, w, strides[1:], padding[1:], dilation[1:], groups)
    return result.reshape(batch, len(windows), *result.shape[1:]).permute(0, 2, 1, 3, 4)


def _spread(
    x: Tensor, strides: list[int], padding: list[int], extra: list[int], reach: list[int]
) -> Tensor:
    """The input of a transposed convolution, with zeros between and around its elements."""
    sizes = x.shape[2:]
    if any(stride > 1 for stride in strides):
        apart = x.reshape(*x.shape[:2], *itertools.chain.from_iterable((n, 1) for n in sizes))
        gaps = [pair for stride in strides for pair in ((0, 0), (0, stride - 1))]
        spread = (size * stride for size, stride in zip(sizes, strides, strict=True))
        x = apart.pad(gaps).reshape(*x.shape[:2], *spread)
    margins = [far - cut for far, cut in zip(reach, padding, strict=True)]
    ends = zip(margins, extra, strides, strict=True)
    return x.pad([(margin, margin + more - (stride - 1)) for margin, more, stride in ends])


def _mirrored(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight as the plain convolution's: channels swapped, flipped."""
    inputs, outputs, *window = weight.shape
    grouped = weight.reshape(groups, inputs // groups, outputs, -1).permute(0, 2, 1, 3)
    flipped = grouped.take(torch.arange(grouped.shape[3]).flip(0), 3)
    return flipped.reshape(groups * outputs, inputs // groups, *window)
