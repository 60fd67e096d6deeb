"""The elements of a lowered graph's constants, made from the imported weights."""

from base64 import b64decode
from collections.abc import Sequence

import numpy as np

from tunemill.backends.cpu.nonfinite import FILLER
from tunemill.extract.views import Buffer, Concatenation, ImportedWeight, InlineValues, View


def elements(view: View, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Flat, and in the view's order."""
    flat = np.ascontiguousarray(_load(view.buffer, weights)).reshape(-1)
    shape = [size for size, _ in view.modes]
    strides = [stride * flat.itemsize for _, stride in view.modes]
    offset = view.offset * flat.itemsize
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset, strides).reshape(-1)


def _load(buffer: Buffer, weights: Sequence[np.ndarray]) -> np.ndarray:
    source = buffer.source
    assert source is not None
    if isinstance(source, ImportedWeight):
        return weights[source.index]
    if isinstance(source, InlineValues):
        return np.frombuffer(b64decode(source.base64), buffer.dtype)
    if isinstance(source, Concatenation):
        return np.concatenate([elements(part, weights) for part in source.parts])
    count, (groups, kh, kw, depth, columns) = source.count, source.weight.shape
    narrow = elements(source.weight, weights).reshape(-1, count, kh, kw, depth, columns)
    wide = np.full((groups // count, kh, kw, count, depth, count, columns), FILLER)
    for index in range(count):
        wide[:, :, :, index, :, index] = narrow[:, index] + 0  # -0.0 + 0 is 0.0
    return wide
