"""Changes to a model's attributes that imitate many more calls, to test whether they are state."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from tunemill.export.snapshot import Snapshot, attribute_of, unequal

Writes = list[tuple[Callable[[Any], None], Any]]

_LATE_COUNT = 720_720_000
"""Stands for a counter after many calls. It is a multiple of most periods."""
_MOST_THRESHOLDS = 16
_MOST_ITEMS = 2**16
_MOST_BYTES = 2**28


class Perturbations:
    """`early` is the model after each test input, and `late` after more rounds of those inputs.

    The writes apply to `early[0]`. Scratch space and caches are the same after every round, so
    only counters and histories differ between `early[-1]` and `late`.
    """

    def __init__(self, early: Sequence[Snapshot], late: Sequence[Snapshot], calls: int) -> None:
        self.base, self.early, self.late, self.calls = early[0], early, late, calls
        self.drifting = {path for other in late for path in early[-1].differences(other)}
        changed = {path for other in early[1:] for path in self.base.differences(other)}
        # Later calls write to more and more of a delay line or ring buffer, so all of it changes.
        self.spreading = {
            _without_indices(path)
            for path in self.drifting & self.base.leaves.keys()
            if path not in changed
            or (self._changed(path, late) & ~self._changed(path, early)).any()
        }
        self.drifting |= set(filter(self._spreads, self.base.leaves))
        changed |= self.drifting
        self.leaves = {path: leaf for path, leaf in self.base.leaves.items() if path in changed}
        self.growing = [
            path
            for path in self.base.containers
            if len({len(items) for items in self._contents(path, [early[-1], *late])}) > 1
        ]

    @property
    def attributes(self) -> list[str]:
        paths = [*self.leaves, *self.growing, *self.base.iterators]
        return list(dict.fromkeys(map(attribute_of, paths)))

    def of_values(self, attributes: Collection[str]) -> Iterator[Writes]:
        """Other values, a kind at a time: an index that makes the model raise hides the rest."""
        floats: Writes = []
        nearby: Writes = []
        largest: Writes = []
        numbers: Writes = []
        for path, leaf in self.leaves.items():
            value = leaf.value
            if leaf.attribute not in attributes or leaf.write is None:
                continue
            if type(value) in (bool, int, float) and path in self.drifting:
                numbers.append((leaf.write, type(value)(value - 1 if value > 0 else value + 1)))
            elif torch.is_tensor(value) and value.numel():
                where = self._changed(path, [*self.early, *self.late]) | self._spreads(path)
                if value.is_floating_point() or value.is_complex():
                    noise = (1 + value.abs()) * (1 + torch.rand_like(value))
                    floats.append((leaf.write, torch.where(where, value + noise, value)))
                    continue
                # Integers may be indices, so they stay within the range seen, or 0 and 1.
                wide = value.long()
                moved = torch.where(wide > 0, wide - 1, wide + 1)
                highest = torch.cat([each.long().flatten() for each in self._arrays(path)]).max()
                for writes, other in ((nearby, moved), (largest, highest)):
                    writes.append((leaf.write, torch.where(where, other, wide).to(value.dtype)))
        yield from filter(None, [floats, nearby, largest, numbers, self._filled(attributes)])

    def of_counts(self, attributes: Collection[str]) -> Iterator[Writes]:
        """Counters and lengths just short of each number that the model may be waiting for."""
        for count in [*self._thresholds, _LATE_COUNT]:
            yield from filter(None, [self._counters(attributes, count - 1)])
            yield from filter(None, [self._lengthened(attributes, count - 1)])

    @functools.cached_property
    def _thresholds(self) -> list[int]:
        """Counts not yet reached that stand in the user's code or in neighbouring attributes."""
        paths = [*self.drifting, *self.base.iterators]
        owners = {attribute_of(path).rpartition(".")[0] for path in paths}
        beside = [
            leaf.value
            for path, leaf in self.base.leaves.items()
            if path not in self.leaves and leaf.attribute.rpartition(".")[0] in {"", *owners}
        ]
        least = max(self.calls - 1, 1)
        numbers = (n for n in [*self.base.literals, *beside] if type(n) is int and n > least)
        return sorted(list(dict.fromkeys(numbers))[:_MOST_THRESHOLDS]) if paths else []

    def _counters(self, attributes: Collection[str], count: int) -> Writes:
        writes: Writes = []
        for path, leaf in [*self.leaves.items(), *self.base.iterators.items()]:
            value = leaf.value
            if leaf.attribute not in attributes or leaf.write is None:
                continue
            if isinstance(value, itertools.count):
                writes.append((leaf.write, itertools.count(count)))
            elif path not in self.drifting:
                continue
            elif type(value) in (int, float):
                writes.append((leaf.write, type(value)(count)))
            elif torch.is_tensor(value) and value.numel() == 1 and value.dtype != torch.bool:
                late = torch.full(value.shape, float(count), dtype=torch.float64)
                writes.append((leaf.write, late.to(value.dtype)))
        return writes

    def _lengthened(self, attributes: Collection[str], length: int) -> Writes:
        """Repeats the items of what grows, within limits, as the model may concatenate them."""
        writes: Writes = []
        for path in self.growing:
            if attribute_of(path) in attributes:
                container = self.base.containers[path]
                items = container.items or max(self._contents(path, self.late), key=len)
                most = min(_MOST_ITEMS, _MOST_BYTES * len(items) // self._bytes_in(path))
                writes.append((container.write, _repeated(items, min(length, most))))
        for path, leaf in self.leaves.items():
            if leaf.attribute in attributes and leaf.write and torch.is_tensor(leaf.value):
                longest = max(self._arrays(path), key=torch.numel)
                sizes = zip(longest.shape, leaf.value.shape, strict=False)
                axes = [axis for axis, (late, early) in enumerate(sizes) if late > early]
                if path in self.drifting and axes and longest.numel():
                    size = longest.shape[axes[0]]
                    most = min(_MOST_ITEMS, _MOST_BYTES * size // longest.nbytes)
                    indices = torch.arange(min(length, most)) % size
                    writes.append((leaf.write, longest.index_select(axes[0], indices)))
        return writes

    def _filled(self, attributes: Collection[str]) -> Writes:
        """Fills the slots of a delay line that still hold `None`."""
        writes: Writes = []
        for path, container in self.base.containers.items():
            if attribute_of(path) in attributes and self._spreads(f"{path}[0]"):
                used = [item for item in container.items if item is not None]
                if 0 < len(used) < len(container.items):
                    writes.append((container.write, _repeated(used, len(container.items))))
        return writes

    def _spreads(self, path: str) -> bool:
        return _without_indices(path) in self.spreading

    def _changed(self, path: str, snapshots: Sequence[Snapshot]) -> torch.Tensor:
        """A mask of the elements that changed. The others may be constants, such as a margin."""
        value = self.base.leaves[path].value
        if not torch.is_tensor(value):
            return torch.tensor(True)
        changed = torch.zeros_like(value, dtype=torch.bool)
        for other in self._arrays(path, snapshots):
            if other.shape == value.shape:
                changed |= unequal(other, value)
        return changed

    def _arrays(self, path: str, snapshots: Sequence[Snapshot] = ()) -> list[torch.Tensor]:
        leaves = (each.leaves.get(path) for each in snapshots or [*self.early, *self.late])
        return [leaf.value for leaf in leaves if leaf and torch.is_tensor(leaf.value)]

    def _contents(self, path: str, snapshots: Sequence[Snapshot]) -> list[list[Any]]:
        return [
            each.containers[path].items if path in each.containers else [] for each in snapshots
        ]

    def _bytes_in(self, path: str) -> int:
        inside = (leaf for at, leaf in self.base.leaves.items() if at.startswith(f"{path}["))
        return 1 + sum(leaf.value.nbytes for leaf in inside if torch.is_tensor(leaf.value))


def _repeated(items: Sequence[Any], length: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(items), length))


def _without_indices(path: str) -> str:
    return re.sub(r"\[\d+\]", "[]", path)
