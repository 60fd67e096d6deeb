"""Examples before PyTorch has answered them: taking them apart, resizing and batching them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunemill.examples.batching import Arrays, Batching, Shapes, shapes_of


@dataclass(frozen=True)
class Item:
    """Flat inputs in the model's dtypes, with any number of rows."""

    inputs: Arrays
    origin: str
    """Where it came from, as in `line 7 of texts.txt`."""
    labels: np.ndarray | None = None
    resize: Callable[[Shapes, bool], Arrays] | None = None
    """A text's own way to other lengths. It is padded, or with True repeated to fill them."""
    filler: int = 0
    parts: tuple["Item", ...] = ()
    """The examples that a batch was made of, if they are several."""


def key_of(arrays: Sequence[np.ndarray], seed: int = 0) -> bytes:
    """Equal for equal inputs, and otherwise as good as random."""
    digest = hashlib.sha256(repr((seed, shapes_of(arrays))).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def taken_apart(items: Iterable[Item], batching: Batching) -> Iterator[Item]:
    """Single rows, or a call's worth where rows depend on each other."""
    span = 1 if batching.independent else batching.size
    for item in items:
        rows = batching.rows_in(shapes_of(item.inputs))
        if rows <= span:
            yield item
            continue
        for start in range(0, rows, span):
            part = np.arange(start, min(start + span, rows))  # which copies, and so frees the rest
            labels = None if item.labels is None else item.labels[part]
            yield Item(batching.take(item.inputs, part), f"row {start} of {item.origin}", labels)


def fitted(item: Item, batching: Batching, shapes: Shapes, fill: bool = False) -> Item:
    """At other sizes, but for its rows. Arrays are stretched or shrunk by evenly spaced picks."""
    pairs = enumerate(zip(item.inputs, shapes, strict=True))
    wanted = tuple((len(x), *new[1:]) if at in batching.inputs else new for at, (x, new) in pairs)
    if item.resize:
        inputs = item.resize(wanted, fill)
    else:
        inputs = tuple(map(stretched, item.inputs, wanted))
    has_one_label = item.labels is not None and item.labels.size == len(item.labels)
    labels = item.labels if has_one_label or wanted == shapes_of(item.inputs) else None
    return replace(item, inputs=inputs, labels=labels)


def stretched(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(
                np.linspace(0, array.shape[axis] - 1, size).round().astype(int), axis
            )
    return array


def batched(items: Iterable[Item], batching: Batching, size: int) -> Iterator[Item]:
    """Calls of `size` rows. Rows share a call if they have the same shapes and other inputs."""
    waiting: dict[tuple, list[Item]] = {}
    for item in items:
        others = [x for at, x in enumerate(item.inputs) if at not in batching.inputs]
        labels = None if item.labels is None else item.labels.shape
        key = () if item.resize else (shapes_of(item.inputs), key_of(others), labels)
        waiting.setdefault(key, []).append(item)
        if len(waiting[key]) == size or not batching.independent:
            yield _call_of(waiting.pop(key), batching, size)
    for group in waiting.values():
        yield _call_of(group, batching, size)


def _call_of(group: list[Item], batching: Batching, size: int) -> Item:
    if len(group) == 1 and batching.rows_in(shapes_of(group[0].inputs)) == size:
        return group[0]
    longest = max(shapes_of(item.inputs) for item in group)
    if any(shapes_of(item.inputs) != longest for item in group):
        group = [fitted(item, batching, longest) for item in group]
    inputs = batching.joined([item.inputs for item in group])
    labels = [item.labels for item in group if item.labels is not None]
    return Item(
        batching.filled(inputs, size),
        group[0].origin if len(group) == 1 else f"the batch that starts with {group[0].origin}",
        np.concatenate(labels) if labels else None,
        filler=size - batching.rows_in(shapes_of(inputs)),
        parts=tuple(group) if group[1:] else (),
    )
