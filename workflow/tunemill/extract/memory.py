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

_MOST_GROWTH, _MOST_SPARE_BYTES = 3, 16 << 20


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
    """Each one's offset, and the arena's size.

    A tensor takes the lowest gap that holds it, which is mostly still in the cache. With threads,
    it rather takes the place of one of its own size, or else a new place while there is room.
    Threads split both tensors alike, so none then writes to lines in another core's cache.
    """
    offsets, size = _place(lifetimes, room=0)
    if not is_parallel:
        return offsets, size
    return _place(lifetimes, room=size + min(_MOST_GROWTH * size, _MOST_SPARE_BYTES))


def _place(lifetimes: Mapping[Key, Lifetime], room: int) -> tuple[dict[Key, int], int]:
    offsets: dict[Key, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last call
    places: dict[int, list[int]] = defaultdict(list)  # the starts of earlier tensors, by size
    size = 0
    for key, each in sorted(lifetimes.items(), key=lambda item: item[1].first):
        live = [block for block in live if block[2] >= each.first]
        length = each.bytes + -each.bytes % ALIGNMENT
        wanted = [*places[length][::-1], *[size] * (size + length <= room)] if room else []
        for offset in (*wanted, 0, *(end for _, end, _ in live)):
            if not any(start < offset + length and offset < end for start, end, _ in live):
                break
        bisect.insort(live, (offset, offset + length, each.last))
        places[length] = [*(start for start in places[length] if start != offset), offset]
        offsets[key], size = offset, max(size, offset + length)
    return offsets, size
