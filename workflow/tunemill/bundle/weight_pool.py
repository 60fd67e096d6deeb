"""Stores the weights of a dynamic model's segments in one file, and equal ones once."""

import hashlib
from pathlib import Path

import numpy as np

from tunemill.bundle import weights
from tunemill.bundle.weights import SHARED_FILE, Placement, WeightIndex, weight_files


class WeightPool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[bytes, int] = {}
        self._segments: dict[str, tuple[Placement, ...]] = {}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SHARED_FILE).write_bytes(b"")

    def add(self, segment: str, source: Path | None = None) -> None:
        """Copy in the segment's weights from `source`, or move in those that it has here."""
        placements = []
        with (self._folder / SHARED_FILE).open("ab") as file:
            for array in weights.map_weights(source or self._folder, segment):
                digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
                if digest not in self._offsets:
                    self._offsets[digest] = weights.append_aligned(file, array)
                placements.append(Placement.of(array, self._offsets[digest]))
        self._segments[segment] = tuple(placements)
        weight_files(self._folder, segment)[0].unlink(missing_ok=True)

    def finish(self) -> None:
        """Write the indices. Until then, the segments' weights cannot be read."""
        size = (self._folder / SHARED_FILE).stat().st_size
        for segment, placements in self._segments.items():
            index = WeightIndex(size=size, tensors=placements, shared=True)
            index.write(weight_files(self._folder, segment)[1])
