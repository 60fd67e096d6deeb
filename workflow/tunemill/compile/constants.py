"""A graph's constants, made from the imported weights as their sources say."""

from base64 import b64decode
from collections.abc import Callable, Sequence

import numpy as np

from tunemill.backends.cpu.nonfinite import FILLER
from tunemill.extract.views import (
    Buffer,
    Computed,
    Concatenation,
    ImportedWeight,
    InlineValues,
    Quantized,
    View,
)

_QUANTIZED_AT_ONCE = 1 << 18
"""So many elements of a matrix stay in the cache."""

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "multiply": np.multiply,
    "divide": np.divide,
    "to_bfloat16": lambda x: x.astype("bfloat16").view(np.uint16),
}


def elements(view: View, weights: Sequence[np.ndarray]) -> np.ndarray:
    """A constant's elements, made from the imported weights: flat, and in the view's order."""
    return _by_modes(view, weights).reshape(-1)


def _shaped(view: View, weights: Sequence[np.ndarray]) -> np.ndarray:
    return _by_modes(view, weights).reshape(view.shape)


def _by_modes(view: View, weights: Sequence[np.ndarray]) -> np.ndarray:
    flat = np.ascontiguousarray(_load(view.buffer, weights)).reshape(-1)
    shape = [size for size, _ in view.modes]
    strides = [stride * flat.itemsize for _, stride in view.modes]
    offset = view.offset * flat.itemsize
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8), offset, strides)


def _load(buffer: Buffer, weights: Sequence[np.ndarray]) -> np.ndarray:
    source = buffer.source
    assert source is not None
    if isinstance(source, ImportedWeight):
        return weights[source.index]
    if isinstance(source, InlineValues):
        return np.frombuffer(b64decode(source.base64), buffer.dtype)
    if isinstance(source, Concatenation):
        return np.concatenate([elements(part, weights) for part in source.parts])
    if isinstance(source, Computed | Quantized):
        with np.errstate(all="ignore"):  # a model's weights may hold infinities
            if isinstance(source, Quantized):
                return _quantized(source, weights)
            return _FUNCTIONS[source.op](*(_shaped(part, weights) for part in source.arguments))
    count, (groups, kh, kw, depth, columns) = source.count, source.weight.shape
    narrow = elements(source.weight, weights).reshape(-1, count, kh, kw, depth, columns)
    wide = np.full((groups // count, kh, kw, count, depth, count, columns), FILLER)
    for index in range(count):
        wide[:, :, :, index, :, index] = narrow[:, index] + 0  # -0.0 + 0 is 0.0
    return wide


def _quantized(source: Quantized, weights: Sequence[np.ndarray]) -> np.ndarray:
    matrix = _shaped(source.matrix, weights)
    groups, depth, columns = matrix.shape
    scale, zero, mean = np.array([1, 0, 0], np.float32).reshape(3, 1, 1, 1)
    if source.inputs is not None:
        scale, zero, mean = _shaped(source.inputs, weights)[..., None]
    is_matrix = source.part == "integers"
    out = np.empty((groups, depth if is_matrix else 1, columns), "int8" if is_matrix else "float32")
    step = max(_QUANTIZED_AT_ONCE // (groups * depth), 16)
    for start in range(0, columns, step):
        part, into = matrix[..., start : start + step], out[..., start : start + step]
        scaled = part * scale
        largest = np.maximum(scaled.max(1, keepdims=True), -scaled.min(1, keepdims=True))
        unit = np.maximum(largest / source.limit, np.finfo(np.float32).tiny)
        if source.part == "scales":
            into[...] = unit
            continue
        integers = np.rint(scaled / unit)
        if is_matrix:
            into[...] = integers
            continue
        # With the inputs at their means, the rounded weights give the true sum.
        true, rounded = mean * part, (zero + mean / scale) * integers
        into[:, 0] = true.sum(1, np.float64) - unit[:, 0] * rounded.sum(1, np.float64)
    return out
