"""Places a graph's temporaries in one arena, where those that never live together overlap."""

import bisect
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tunemill.bundle.weights import ALIGNMENT

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    bytes: int
    first: int
    last: int
    """The first and the last call that use it."""


def place(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each one's offset, and the arena's size. Each takes the lowest gap that holds it, so that a
    kernel mostly writes to memory that is still in the cache."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last call
    size = 0
    for key, each in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = [block for block in live if block[2] >= each.first]
        room, offset = each.bytes + -each.bytes % ALIGNMENT, 0
        for start, end, _ in live:
            if offset + room <= start:
                break
            offset = max(offset, end)
        bisect.insort(live, (offset, offset + room, each.last))
        offsets[key], size = offset, max(size, offset + room)
    return offsets, size
