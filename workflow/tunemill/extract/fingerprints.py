"""Tells which constants are equal, in any segment, order of storage and float type, by a sample.

No answer depends on it. Each kernel packs its own constant, and only equal bytes are merged.
"""

from base64 import b64decode
from collections.abc import Hashable, Sequence
from math import prod

import numpy as np

from tunemill.extract.views import (
    Computed,
    Concatenation,
    ImportedWeight,
    InlineValues,
    MergedGroups,
    Quantized,
    View,
)

_PLACES = np.arange(1, 65) * (5**0.5 - 1) / 2 % 1
"""Multiples of the golden ratio spread evenly, and keep in step with no row length."""


def fingerprint(view: View, weights: Sequence[np.ndarray]) -> Hashable:
    positions = (_PLACES * prod(view.shape)).astype(np.int64)
    facts: list[Hashable] = [view.shape, _sample(view, positions, weights).tobytes()]
    if isinstance(source := view.buffer.source, Quantized):
        inputs = source.inputs and fingerprint(source.inputs, weights)
        facts += [source.matrix.shape, source.limit, inputs]
    return tuple(facts)


def _sample(view: View, positions: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """The imported numbers that these elements are made from."""
    at = np.full_like(positions, view.offset)
    for size, stride in reversed(view.modes):
        positions, coordinates = np.divmod(positions, size)
        at += coordinates * stride
    match view.buffer.source:
        case ImportedWeight(index):
            return weights[index].reshape(-1)[at].astype(np.float64)
        case InlineValues(base64):
            return np.frombuffer(b64decode(base64), view.dtype)[at].astype(np.float64)
        case Concatenation(parts):
            values = np.empty(len(at))
            for part in parts:
                inside = (at >= 0) & (at < prod(part.shape))
                values[inside] = _sample(part, at[inside], weights)
                at -= prod(part.shape)
            return values
        case Computed(arguments=(first, *_)) | Quantized(matrix=first) | MergedGroups(weight=first):
            return _sample(first, at, weights)
    raise ValueError("only a constant has a fingerprint")
