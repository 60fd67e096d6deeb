"""A segment's weights: one file of raw, aligned tensors, and an index beside it.

The file is the image of the memory that kernels read, so loading it is one read and no copy.
safetensors cannot be that, as it allows no padding between tensors.
The segments of a dynamic model have indices of their own into one shared file.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from pydantic import Field

from tunemill.errors import TunemillError
from tunemill.support.records import Record, Value, is_empty

ALIGNMENT = 64
"""TVM's kernels assume this of every argument."""
HUGE_PAGE = 2 << 20
SHARED_FILE = "shared.weights"

_in_use: weakref.WeakValueDictionary[tuple[int, ...], np.ndarray] = weakref.WeakValueDictionary()
"""The shared files that some loaded segment still reads, by their identity on the disk."""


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
    data, index = _open(folder, segment)
    if index.size == 0:
        return index.views(np.empty(0, np.uint8))
    return index.views(np.asarray(np.memmap(data, np.uint8, mode="c")))


def read_weights(folder: Path, segment: str) -> list[np.ndarray]:
    """The weights, in one arena of huge pages: a model streams them all on every call."""
    data, index = _open(folder, segment)
    status = data.stat()
    identity = (status.st_dev, status.st_ino, status.st_ctime_ns)
    if (memory := _in_use.get(identity)) is None:
        memory = arena(index.size)
        with data.open("rb") as file:
            file.readinto(memory.data)
        if index.shared:
            # NumPy makes this array, and not the one that it is cut from, the base of its views.
            memory = _in_use[identity] = np.frombuffer(memory.data, np.uint8)
    return index.views(memory)


def arena(size: int) -> np.ndarray:
    """Zeroed, aligned bytes, in huge pages where the system grants them."""
    boundary = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    pages = mmap.mmap(-1, size + boundary, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % boundary
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # A kernel built without transparent huge pages refuses; small pages serve as well.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return memory[start : start + size]


def _open(folder: Path, segment: str) -> tuple[Path, WeightIndex]:
    data, index_file = weight_files(folder, segment)
    index = WeightIndex.read(index_file)
    data = folder / SHARED_FILE if index.shared else data
    if not data.is_file() or data.stat().st_size != index.size:
        raise TunemillError(f"{data} is missing or cut short; delete {folder} and run again")
    return data, index
