"""Places a graph's temporaries in one arena, where those that never live together overlap."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tvm import DataType

from tunemill.bundle.weights import ALIGNMENT
from tunemill.extract.lowered import KernelCall, LoweredGraph
from tunemill.extract.views import Buffer
from tunemill.kernels.tasks import PlacedCall

Key = TypeVar("Key", bound=Hashable)

_MOST_GROWTH, _MOST_SPARE_BYTES = 1, 16 << 20


class Lifetime(NamedTuple):
    bytes: int
    first: int
    last: int
    """The first and the last call that use it."""


def placed_calls(graph: LoweredGraph, is_parallel: bool) -> list[PlacedCall]:
    """About as a bundle will lay the graph out, but with room for every alternative."""

    def parts(call: KernelCall) -> list[tuple[Buffer, int]]:
        buffers = [*(view.buffer for view in call.inputs), *call.outputs]
        return [each.within or (each, 0) for each in buffers]

    def offset(whole: Buffer, start: int) -> int | None:
        return None if whole.source else offsets[whole] + start * DataType(whole.dtype).itemsize

    calls: list[tuple[KernelCall, str | None, tuple[str, ...]]] = []
    replacing = defaultdict(list)
    for each in graph.replacements:
        for at in each.places:
            replacing[at].append(each)
    for at, call in enumerate(graph.calls):
        calls.append((call, None, tuple(each.alternative.key for each in replacing[at])))
        for each in (each for each in replacing[at] if at == each.places[-1]):
            calls += [(other, each.alternative.key, ()) for other in each.calls]

    lifetimes: dict[Buffer, Lifetime] = {}
    for at, (call, *_) in enumerate(calls):
        for whole in (whole for whole, _ in parts(call) if not whole.source):
            first = lifetimes[whole].first if whole in lifetimes else at
            lifetimes[whole] = Lifetime(whole.size * DataType(whole.dtype).itemsize, first, at)
    offsets, _ = place(lifetimes, is_parallel)
    return [
        PlacedCall(
            task=call.task,
            offsets=tuple(offset(*part) for part in parts(call)),
            only_in=only_in,
            unless=unless,
        )
        for call, only_in, unless in calls
    ]


def place(lifetimes: Mapping[Key, Lifetime], is_parallel: bool) -> tuple[dict[Key, int], int]:
    """Each one's offset, and the arena's size."""
    packed, size = _in_lowest_gaps(lifetimes)
    if is_parallel:
        centered, larger = _centered_in_slots(lifetimes)
        if larger - size <= min(_MOST_GROWTH * size, _MOST_SPARE_BYTES):
            return centered, larger
    return packed, size


def _in_lowest_gaps(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """The lowest gap that holds a tensor is mostly still in the cache."""
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last call
    size = 0
    for key, each in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = [block for block in live if block[2] >= each.first]
        offset, length = 0, _aligned(each.bytes)
        for start, end, _ in live:
            if offset + length <= start:
                break
            offset = end
        bisect.insort(live, (offset, offset + length, each.last))
        offsets[key], size = offset, max(size, offset + length)
    return offsets, size


def _centered_in_slots(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """The tensors of a slot have their middles at one address. Threads split a tensor evenly, so
    those that write its first half write to no lines that are in the caches of the others."""
    offsets: dict[Key, int] = {}
    slots: list[tuple[int, int, set[int]]] = []  # start, bytes, the calls in which it is taken
    size = 0
    for key, each in sorted(lifetimes.items(), key=lambda item: -item[1].bytes):
        calls, length = range(each.first, each.last + 1), _aligned(each.bytes)
        slot = next((slot for slot in slots if slot[2].isdisjoint(calls)), None)
        if slot is None:
            slots.append(slot := (size, length, set()))
            size += length
        start, room, taken = slot
        taken.update(calls)
        offsets[key] = start + _aligned((room - length) // 2)
    return offsets, size


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
