"""`FILE.npz` and `FILE.safetensors`: an array for each input, with the examples along axis 0."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tunemill.config.base import suggest
from tunemill.errors import TunemillError
from tunemill.examples.items import Item
from tunemill.examples.readers.array_files import StoredArray, open_arrays
from tunemill.examples.readers.base import LABELS, Request
from tunemill.support.text import one_line, some_of

MAX_ROWS = 50_000_000
MAX_ELEMENTS = 2**27
"""Of the entries that are read, though at least `MIN_ENTRIES` are."""
MIN_ENTRIES = 4


def read(request: Request) -> Iterator[Item]:
    file, signature, batching = request.data.path.name, request.signature, request.batching
    names = [info.name for info in signature.inputs]
    fills = {each.name: each.fill for each in signature.parameters if each.fill is not None}
    with open_arrays(request.data.path) as stored:
        _check_names(file, list(stored), names, fills)
        roles = {name: _role(request, name, stored[name]) for name in names if name in stored}
        by_example = [name for name in stored if roles.get(name) != "shared"]
        count = _count(file, {name: stored[name] for name in by_example})
        # Rows that depend on each other stay together, a call's worth at a time.
        span = 1 if batching.independent or "rows" not in roles.values() else batching.size
        per_entry = max(
            (stored[name].shape[1] for name in roles if _is_batches(request, name, roles[name])),
            default=span,
        )
        fitting = _entries_that_fit(file, {name: stored[name] for name in by_example}) // span
        most = min(math.ceil(request.most / per_entry), max(fitting, MIN_ENTRIES))
        starts = request.chosen(math.ceil(count / span), most)
        spans = [range(start * span, min(start * span + span, count)) for start in starts]
        indices = [index for each in spans for index in each]
        arrays = {
            name: array.rows(indices) if name in by_example else array.whole()
            for name, array in stored.items()
        }
    for number, rows in enumerate(spans):
        given = {}
        for name, array in arrays.items():
            role = roles.get(name, "rows" if "rows" in roles.values() else "stacked")
            part = array[number * span : number * span + len(rows)] if name in by_example else array
            given[name] = np.asarray(part[0]) if role == "stacked" else part
        sizes = request.any_rows.sizes_of([given[n].shape if n in given else None for n in names])
        inputs = [
            given[name] if name in given else np.full(shape, fills[name])
            for name, shape in zip(names, request.any_rows.input_shapes(sizes), strict=True)
        ]
        labels = None if LABELS in names else given.get(LABELS)
        yield request.item(inputs, labels, f"example {rows[0]} of {file}")


def _check_names(file: str, given: list[str], names: list[str], fills: Mapping[str, int]) -> None:
    takes = f"the model takes {some_of(names)}"
    for name in given:
        if name not in (*names, LABELS):
            unused = [each for each in (*names, LABELS) if each not in given]
            hint = suggest(name, unused, otherwise=f"{takes}, so rename or remove it")
            raise TunemillError(
                f"the array {one_line(name, 80)!r} in {file} is not an input; {hint}"
            )
    for name in names:
        if name not in given and name not in fills:
            raise TunemillError(f"{file} has no array {name!r}; {takes}, so add it")


def _role(request: Request, name: str, array: StoredArray) -> str:
    """`rows`: axis 0 is the batch. `stacked`: it is a further axis, with the whole input at each
    index. `shared`: the input has no batch axis, and every example has the same one."""
    signature = request.any_rows
    position = [info.name for info in signature.inputs].index(name)
    pattern = signature.input_shapes({each.name: each.name for each in signature.dimensions})
    is_batched = position in request.batching.inputs
    is_stacked = len(array.shape) == len(pattern[position]) + 1
    shape = array.shape[1:] if is_stacked else array.shape
    file = request.data.path.name
    if 0 in array.shape:
        raise TunemillError(f"{name} in {file} is empty, with shape {array.shape}; add examples")
    pairs = zip(pattern[position], shape, strict=False)
    if len(shape) != len(pattern[position]) or any(
        isinstance(wanted, int) and wanted != size for wanted, size in pairs
    ):
        wanted = ", ".join(
            map(str, pattern[position] if is_batched else ["examples", *pattern[position]])
        )
        raise TunemillError(
            f"{name} in {file} has shape {array.shape}, and the model needs ({wanted}); reshape it"
        )
    try:  # the ranges of symbolic dimensions, before any row is read
        signature.sizes_of([shape if at == position else None for at in range(len(pattern))])
    except TunemillError as error:
        raise TunemillError(f"{file}: {error}") from None
    return "stacked" if is_stacked else "rows" if is_batched else "shared"


def _is_batches(request: Request, name: str, role: str) -> bool:
    batched = [request.signature.inputs[position].name for position in request.batching.inputs]
    return role == "stacked" and name in batched


def _entries_that_fit(file: str, arrays: Mapping[str, StoredArray]) -> int:
    sizes = {name: math.prod(array.shape[1:]) for name, array in arrays.items()}
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] > MAX_ELEMENTS:
        raise TunemillError(
            f"{largest} in {file} has shape {arrays[largest].shape}, with more than "
            f"{MAX_ELEMENTS:,} values at each index of axis 0; put the examples along that axis"
        )
    return MAX_ELEMENTS // sum(sizes.values())


def _count(file: str, arrays: Mapping[str, StoredArray]) -> int:
    """Of the examples, on which all arrays must agree."""
    lengths = {name: (array.shape or (0,))[0] for name, array in arrays.items()}
    first = next((name for name in lengths if name != LABELS), None)
    if first is None:
        raise TunemillError(f"no input in {file} has an axis of examples; stack them along axis 0")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise TunemillError(
                f"{name} in {file} has shape {arrays[name].shape}, and {first} has "
                f"{lengths[first]} examples; give each array the same length along axis 0"
            )
    if lengths[first] > MAX_ROWS:
        raise TunemillError(f"{file} has more than {MAX_ROWS:,} examples; keep a part of them")
    return lengths[first]
