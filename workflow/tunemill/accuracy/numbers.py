"""The comparison of two arrays. The gate, the import check and tuning each set its tolerances."""

from typing import Any

import numpy as np

MASK_MAGNITUDE = 9e3
"""Models mark masked scores with -1e4, -1e9 or the dtype's lowest value."""


def difference(
    actual: np.ndarray, expected: np.ndarray, absolute: float | None = None, relative: float = 0
) -> str | None:
    """How `actual` is wrong, if it is. Without `absolute`, every element must be equal.

    With it, an element may be off by `absolute` plus `relative` times its expected size, and NaN
    and infinities must be in the same places.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"it is {describe(actual)} and should be {describe(expected)}"
    if absolute is None:
        agrees = actual == expected
    else:
        wide = np.promote_types(expected.dtype, np.float32)
        got, want = np.asarray(actual, wide), np.asarray(expected, wide)
        with np.errstate(over="ignore"):
            agrees = np.isclose(got, want, relative, np.float64(absolute), equal_nan=True)
    if agrees.all():
        return None
    place = tuple(np.argwhere(~agrees)[0].tolist())
    return (
        f"{np.count_nonzero(~agrees)} of {agrees.size} elements differ, the first at "
        f"{list(place)}, which is {actual.item(place):.6g} and should be {expected.item(place):.6g}"
    )


def describe(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))


def unmasked(values: np.ndarray) -> np.ndarray:
    """True except at mask values, beside which any error in the real numbers would look small."""
    magnitudes = np.abs(values)
    small = magnitudes < MASK_MAGNITUDE
    stand_apart = 0 < 10 * largest(magnitudes[small]) < magnitudes[~small].min(initial=np.inf)
    return small if stand_apart else np.ones_like(small)


def as_array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    from tunemill.runtime.tensors import to_numpy  # which imports torch

    return to_numpy(tensor)
