"""The calls that a model will be asked, from the user's `data`."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tunemill.bundle.dimensions import sample_sizes
from tunemill.errors import TunemillError
from tunemill.examples.batching import Batching, Shapes
from tunemill.examples.items import Item, batched, fitted, key_of, taken_apart
from tunemill.examples.probe import Cost
from tunemill.examples.readers import READERS
from tunemill.examples.readers.base import Request
from tunemill.export.check_sizes import sizes_to_check
from tunemill.models.data import MAX_EXAMPLES

MIN_EXAMPLES = 8
"""So many are used whatever they cost."""
MAX_PER_SAMPLE = 128

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sides:
    calibration: Sequence[Item]
    held_out: Sequence[Item]


@dataclass(frozen=True)
class Plan:
    """The fields mean what they do in `ExamplesInfo`."""

    own: Sides
    samples: Iterable[Sides] = ()
    other_sizes: Iterable[Item] = ()


def most_examples(cost: Cost, shapes: Sequence[Sequence[int]], batching: Batching) -> int:
    """How many rows of these shapes fit in the limits."""
    rows = batching.rows_in(shapes)
    span = 1 if batching.independent else rows
    fitting = int(rows / span / (cost.share(shapes) or 1e-9))
    return span * min(max(fitting, MIN_EXAMPLES), MAX_EXAMPLES)


def plan_data(request: Request, cost: Cost) -> Plan:
    signature, batching = request.signature, request.batching
    span = 1 if batching.independent else batching.size
    read = taken_apart(READERS[request.data.kind](request), batching)
    items = cost.subset(read, request.most // span, MIN_EXAMPLES, request.entry.seed)
    if not items:
        raise TunemillError(f"{request.data} gives no example; yield each call's inputs")
    # Calibration needs one example, and the gate needs two.
    calibration, held_out = (items[1::2], items[::2]) if items[1:] else (items, [])
    log.info("%d examples for calibration, and %d held out", len(calibration), len(held_out))
    own = Sides(*(list(batched(side, batching, batching.size)) for side in (calibration, held_out)))
    if not signature.dimensions:
        return Plan(own)

    def shapes_at(all_sizes: Sequence[dict[str, int]]) -> list[Shapes]:
        return [tuple(signature.input_shapes(sizes)) for sizes in all_sizes]

    at_samples = shapes_at(sample_sizes(signature.dimensions))

    def sample(shapes: Shapes) -> Sides:
        # Examples that differ may become equal when they are shortened.
        seen = {key_of(item.inputs) for item in calibration}
        sides = []
        for side, known in ((calibration, set()), (held_out, seen)):
            new = unseen((fitted(item, batching, shapes) for item in side), known)
            limited = itertools.islice(new, MAX_PER_SAMPLE // 2)
            kept = cost.within(limited, 0.5 / len(at_samples), MIN_EXAMPLES // 2)
            seen |= known
            sides.append(list(batched(kept, batching, batching.rows_in(shapes))))
        return Sides(*sides)

    def other_sizes() -> Iterator[Item]:
        supply = itertools.cycle(held_out)
        for shapes in [*at_samples, *shapes_at(sizes_to_check(signature.dimensions))]:
            size = batching.rows_in(shapes)
            rows = itertools.islice(supply, size if batching.independent else 1)
            full = (
                fitted(replace(item, labels=None), batching, shapes, fill=True) for item in rows
            )
            yield from itertools.islice(batched(full, batching, size), 1)

    return Plan(own, map(sample, at_samples), other_sizes())


def unseen(items: Iterable[Item], seen: set[bytes]) -> Iterator[Item]:
    for item in items:
        if (key := key_of(item.inputs)) not in seen:
            seen.add(key)
            yield item
