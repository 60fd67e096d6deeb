"""Arrays in .npz and .safetensors files, from which some rows are read and the rest never held."""

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from tunemill.errors import TunemillError
from tunemill.examples.readers.base import is_numeric
from tunemill.models.data import MAX_ARRAY_BYTES, check_size
from tunemill.runtime.tensors import to_numpy
from tunemill.support.text import MEBIBYTE, one_line

_BLOCK_BYTES = 16 * MEBIBYTE
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, safetensors.SafetensorError)


class StoredArray(ABC):
    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, indices: Sequence[int]) -> np.ndarray:
        """The indices ascend. A scalar counts as one row."""

    def whole(self) -> np.ndarray:
        return self.rows(range(self.shape[0] if self.shape else 1)).reshape(self.shape)


class _Safetensor(StoredArray):
    def __init__(self, file: Any, name: str) -> None:
        self._slice = file.get_slice(name)
        self.shape = tuple(self._slice.get_shape())

    def rows(self, indices: Sequence[int]) -> np.ndarray:
        if not self.shape:
            return to_numpy(self._slice[...])[None]
        return np.concatenate([to_numpy(self._slice[at : at + 1]) for at in indices])


class _ZippedArray(StoredArray):
    """`np.load` would inflate the whole array."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, where: str) -> None:
        self._archive, self._member = archive, member
        with archive.open(member) as stream:
            is_first = npy.read_magic(stream) == (1, 0)
            header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, self._by_column, self._dtype = header(stream)
            self._start = stream.tell()
        if not is_numeric(self._dtype):
            raise TunemillError(
                f"{where} holds {self._dtype.name} values; save numbers, "
                "with every example padded to one shape"
            )
        if self._start + math.prod(self.shape) * self._dtype.itemsize > member.file_size:
            raise EOFError(f"{member.filename} is cut short")

    def rows(self, indices: Sequence[int]) -> np.ndarray:
        count, width = (self.shape or (1,))[0], math.prod(self.shape[1:])
        found = np.empty((len(indices), width), self._dtype)
        with self._archive.open(self._member) as stream:
            stream.read(self._start)
            # As pandas and transposes leave them, some arrays are stored column by column.
            if self._by_column:
                for start, block in self._blocks(stream, width, count):
                    found[:, start : start + len(block)] = block[:, indices].T
            else:
                wanted = np.asarray(indices)
                for start, block in self._blocks(stream, count, width):
                    inside = (start <= wanted) & (wanted < start + len(block))
                    found[inside] = block[wanted[inside] - start]
        return found.reshape(len(indices), *self.shape[1:], order="F" if self._by_column else "C")

    def _blocks(
        self, stream: IO[bytes], count: int, width: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """All of them, since the archive's checksum is verified only at a member's end."""
        line_bytes = width * self._dtype.itemsize
        step = max(_BLOCK_BYTES // max(line_bytes, 1), 1)
        for start in range(0, count, step):
            lines = min(step, count - start)
            content = stream.read(lines * line_bytes)
            yield start, np.frombuffer(content, self._dtype).reshape(lines, width)


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    is_npz = path.suffix.lower() == ".npz"
    try:
        if is_npz:
            with zipfile.ZipFile(path) as archive:
                members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
                check_size(path, sum(each.file_size for each in members.values()), MAX_ARRAY_BYTES)
                yield {
                    name: _ZippedArray(archive, member, f"{name} in {path.name}")
                    for name, member in members.items()
                }
        else:
            with safetensors.safe_open(path, framework="pt") as file:
                yield {name: _Safetensor(file, name) for name in file.keys()}  # noqa: SIM118
    except _DAMAGE as error:
        writer = "numpy.savez" if is_npz else "safetensors' save_file"
        raise TunemillError(
            f"{path.name} is not a whole {path.suffix} file ({one_line(str(error), 100)}); "
            f"write it with {writer}"
        ) from None
