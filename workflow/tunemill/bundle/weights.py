"""A segment's weights: one file of raw, aligned tensors, and an index beside it.

The file is the image of the memory that kernels read, so loading it is one read and no copy.
safetensors cannot be that, as it allows no padding between tensors.
The segments of a dynamic model have indices of their own into one shared file.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from pydantic import Field

from tunemill.errors import TunemillError
from tunemill.support.records import Record, Value, is_empty

ALIGNMENT = 64
"""TVM's kernels assume this of every argument."""
SHARED_FILE = "shared.weights"


class Placement(Value):
    offset: int
    shape: tuple[int, ...]
    dtype: str


class WeightIndex(Record):
    FORMAT = "tunemill-weights"

    size: int
    tensors: tuple[Placement, ...]
    shared: bool = Field(default=False, exclude_if=is_empty)

    def views(self, memory: np.ndarray) -> list[np.ndarray]:
        """The tensors inside the bytes of the weights file."""
        arrays = []
        for tensor in self.tensors:
            size = math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
            raw = memory[tensor.offset : tensor.offset + size]
            arrays.append(raw.view(tensor.dtype).reshape(tensor.shape))
        return arrays


def weight_files(folder: Path, segment: str) -> tuple[Path, Path]:
    """The data, unless it is in `SHARED_FILE`, and its index."""
    return folder / f"{segment}.weights", folder / f"{segment}.weights.json"


def save_weights(out: Path, segment: str, arrays: Sequence[np.ndarray]) -> None:
    data, index = weight_files(out, segment)
    out.mkdir(parents=True, exist_ok=True)
    placements = []
    with data.open("wb") as file:
        for array in arrays:
            file.write(bytes(-file.tell() % ALIGNMENT))
            placement = Placement(offset=file.tell(), shape=array.shape, dtype=array.dtype.name)
            placements.append(placement)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        size = file.tell()
    WeightIndex(size=size, tensors=tuple(placements)).write(index)


def map_weights(folder: Path, segment: str) -> list[np.ndarray]:
    """The weights, read from the disk only where they are touched. Writes stay private."""
    data, index = open_weights(folder, segment)
    if index.size == 0:
        return index.views(np.empty(0, np.uint8))
    return index.views(np.asarray(np.memmap(data, np.uint8, mode="c")))


def open_weights(folder: Path, segment: str) -> tuple[Path, WeightIndex]:
    data, index_file = weight_files(folder, segment)
    index = WeightIndex.read(index_file)
    data = folder / SHARED_FILE if index.shared else data
    if not data.is_file() or data.stat().st_size != index.size:
        raise TunemillError(f"{data} is missing or cut short; delete {folder} and run again")
    return data, index
