"""Rules for convolution and pooling. Their outputs are channels-last, seen as NCHW by strides."""

from collections.abc import Sequence
from math import gcd

import numpy as np

from tunemill.backends.cpu.nest import lanes
from tunemill.backends.cpu.nonfinite import FILLER
from tunemill.extract import terms
from tunemill.extract.operators import Rule, Site, float32_only
from tunemill.extract.products import add_product, stored_weight
from tunemill.extract.views import View, coalesce
from tunemill.kernels.convolution import Convolution
from tunemill.kernels.pointwise import Pointwise
from tunemill.kernels.sliding import Pair, Sliding
from tunemill.kernels.window import Window

_CHANNELS_LAST = (0, 2, 3, 1)


def _pair(values: Sequence[int]) -> Pair:
    return int(values[0]), int(values[1])


def _sliding(site: Site, kernel: Sequence[int]) -> Sliding:
    attrs = site.attrs
    return Sliding(
        kernel=_pair(kernel),
        stride=_pair(attrs.strides),
        dilation=_pair(attrs.dilation),
        before=_pair(attrs.padding),
        output=_pair(site.shape[2:]),
    )


def _output(site: Site, out: View) -> View:
    return View.whole(out.buffer, [site.shape[axis] for axis in _CHANNELS_LAST]).permute(
        (0, 3, 1, 2)
    )


def _image(site: Site, *, channels_last: bool) -> View:
    """The input as `[n][h][w][c]`, with one stride for each axis."""
    image = site.view(0).permute(_CHANNELS_LAST)
    plain = all(len(axis) < 2 for axis in image.axes)
    return (
        image if plain and not (channels_last and image.stride(3) > 1) else site.graph.copy(image)
    )


def _absorb_padding(site: Site, image: View, sliding: Sliding) -> tuple[View, Sliding]:
    """Read past an explicit zero padding of height and width, as "same" convolutions have."""
    node = next((n for n in site.graph.nodes[-1:] if image.buffer in n.outputs), None)
    if node is None or node.family is not Pointwise or node.fields.get("fill") != "0.0":
        return image, sliding
    order = image.storage_order()
    if image.permute(order) != View.whole(image.buffer, node.shape):
        return image, sliding
    source = node.operands[0].permute(order.index(axis) for axis in range(4))
    corner = [node.fields["corners"][0][order.index(axis)] for axis in range(4)]
    if source.shape[::3] != image.shape[::3] or any(len(axis) > 1 for axis in source.axes):
        return image, sliding
    before = (sliding.before[0] + corner[1], sliding.before[1] + corner[2])
    return source, sliding.model_copy(update={"before": before})


def _widen_groups(weight: View, count: int) -> View:
    """Put `count` groups on the diagonal of one, so that narrow groups fill a vector."""
    groups, kh, kw, depth, columns = weight.shape

    def load() -> np.ndarray:
        narrow = weight.array().reshape(-1, count, kh, kw, depth, columns)
        wide = np.full((groups // count, kh, kw, count, depth, count, columns), FILLER)
        for index in range(count):
            wide[:, :, :, index, :, index] = narrow[:, index] + 0  # -0.0 + 0 is 0.0
        return wide

    return View.constant((groups // count, kh, kw, count * depth, count * columns), "float32", load)


def _convolution(site: Site) -> View | None:
    if (site.attrs.data_layout, site.attrs.kernel_layout) != ("NCHW", "OIHW"):
        return None
    weight, groups = site.view(1), int(site.attrs.groups)
    outputs, depth, *kernel = weight.shape
    batch, width = site.shape[0], lanes(site.cpu)
    sliding = _sliding(site, kernel)
    depthwise = depth == 1 and outputs == groups > 1
    image = _image(site, channels_last=depthwise or (depth >= width and kernel == [3, 3]))
    image, sliding = _absorb_padding(site, image, sliding)
    if depthwise:
        operands = [image, weight.group([2], [3], [0, 1])]
        shape = [batch, *sliding.output, outputs]
        out = site.graph.add(
            Window, operands, terms.result(), shape, sliding=sliding, reduction="sum"
        )
        return _output(site, out)

    weight = site.graph.reshape(weight, (groups, outputs // groups, depth, *kernel))
    weight = weight.permute((0, 3, 4, 2, 1))
    count = gcd(groups, max(width * groups // outputs, 1)) if weight.is_constant else 1
    if count > 1:
        weight, groups, depth = _widen_groups(weight, count), groups // count, depth * count
    right = weight.group([0], [1, 2, 3], [4])
    three_by_three = kernel == [3, 3] and groups == 1
    if three_by_three or sliding.pads(*image.shape[1:3]):
        shape = [batch * sliding.output[0] * sliding.output[1], groups, outputs // groups]
        operands = [image, stored_weight(site.graph, right)]
        out = site.graph.add(
            Convolution, operands, terms.result(), shape, sliding=sliding, diagonal=count
        )
        return _output(site, out)

    n, h, w, c = (image.stride(axis) for axis in range(4))
    (sh, sw), (dh, dw), (height, breadth) = sliding.stride, sliding.dilation, sliding.output
    axes = (
        [(groups, depth * c)],
        [(batch, n), (height, h * sh), (breadth, w * sw)],
        [(kernel[0], h * dh), (kernel[1], w * dw), (depth, c)],
    )
    windows = View(image.buffer, image.offset, tuple(map(coalesce, axes)))
    return _output(site, add_product(site.graph, windows, right, interleaved=True, diagonal=count))


def _divisors(site: Site, sliding: Sliding) -> np.ndarray:
    """How many elements each output of an average pool is the mean of."""
    counts = []
    for axis, size in enumerate(site.view(0).shape[2:]):
        before, after = sliding.before[axis], int(site.attrs.padding[axis + 2])
        positions = np.arange(sliding.output[axis])[:, None]
        taps = sliding.tap(axis, positions, np.arange(sliding.kernel[axis])) - before
        low, high = (-before, size + after) if site.attrs.count_include_pad else (0, size)
        counts.append(((low <= taps) & (taps < high)).sum(axis=1))
    return np.maximum(np.outer(*counts), 1)


def _pool(site: Site) -> View | None:
    if site.attrs.layout != "NCHW":
        return None
    sliding = _sliding(site, site.attrs.pool_size)
    shape = [site.shape[axis] for axis in _CHANNELS_LAST]
    epilogue, reduction = terms.result(), "max"
    if site.name == "avg_pool2d":
        shares = (1 / _divisors(site, sliding)).astype(np.float32)
        table = View.constant((*shares.shape, 1), "float32", lambda: shares).broadcast(shape)
        share = terms.number(shares.max()) if shares.min() == shares.max() else terms.read(table)
        epilogue, reduction = terms.apply("multiply", epilogue, share), "sum"
    image = _image(site, channels_last=True)
    return _output(
        site, site.graph.add(Window, [image], epilogue, shape, sliding=sliding, reduction=reduction)
    )


RULES: dict[str, Rule] = {
    "conv2d": float32_only(_convolution),
    "max_pool2d": float32_only(_pool),
    "avg_pool2d": float32_only(_pool),
}
