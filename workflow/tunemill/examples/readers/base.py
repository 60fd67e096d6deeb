"""What a reader is given, and the checks that every reader's arrays go through."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from tunemill.bundle.structure import Signature, TensorInfo
from tunemill.errors import TunemillError
from tunemill.examples.batching import Arrays, Batching, shapes_of
from tunemill.examples.items import Item
from tunemill.models.data import DataSource
from tunemill.models.entry import ModelEntry

LABELS = "labels"


@dataclass(frozen=True)
class Request:
    data: DataSource
    entry: ModelEntry
    module: nn.Module
    signature: Signature
    batching: Batching
    most: int
    """How many examples will be used. A reader that can choose among its own yields no more."""

    @cached_property
    def any_rows(self) -> Signature:
        return self.batching.with_any_rows(self.signature)

    def chosen(self, count: int, most: int | None = None) -> list[int]:
        """A seeded subset of `range(count)`, ascending."""
        size = min(count, most or self.most)
        return sorted(random.Random(self.entry.seed).sample(range(count), size))

    def item(self, arrays: Sequence[np.ndarray], labels: np.ndarray | None, origin: str) -> Item:
        """Checks the shapes, and converts to the model's dtypes."""
        try:
            self.any_rows.sizes_of(shapes_of(arrays))
            inputs: Arrays = tuple(map(_converted, arrays, self.signature.inputs))
            if labels is not None:
                labels = _labels_for(self.batching.rows_in(shapes_of(inputs)), labels)
        except TunemillError as error:
            raise TunemillError(f"{origin}: {error}") from None
        return Item(inputs, origin, labels)


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype.name == "bfloat16"


def _converted(array: np.ndarray, info: TensorInfo) -> np.ndarray:
    """Floats may be rounded to the model's. No other conversion may change a value."""
    wanted = np.dtype(info.dtype)
    fault = f"{info.name} is {array.dtype.name}, and the model takes {wanted.name}"
    is_float = "float" in wanted.name
    if not is_numeric(array.dtype) or (array.dtype.kind == "c" and wanted.kind != "c"):
        raise TunemillError(f"{fault}; convert it")
    if is_float and array.dtype == np.uint8 and array.ndim > 3:
        raise TunemillError(f"{fault}; scale and normalize the pixels as the model expects")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.array(array, wanted, order="C")
    if is_float or wanted.kind == "c":
        changed = array[np.isfinite(array) & ~np.isfinite(converted)]
    else:
        changed = array[converted != array]
    if changed.size:
        raise TunemillError(f"{fault}, which cannot hold its value {changed[0]}; correct it")
    return converted


def _labels_for(rows: int, labels: np.ndarray) -> np.ndarray:
    if not is_numeric(labels.dtype) or labels.dtype.kind == "c":
        raise TunemillError(f"{LABELS} is {labels.dtype}; give class numbers, counted from 0")
    if rows == 1 and labels.shape[:1] != (1,):
        labels = labels[None]
    if labels.shape[:1] != (rows,):
        raise TunemillError(f"{LABELS} has shape {labels.shape} for {rows} rows; give one for each")
    return np.array(labels, np.int64 if labels.dtype.kind in "biu" else np.float64)
