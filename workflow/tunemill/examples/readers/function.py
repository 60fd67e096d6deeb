"""`path:FILE,function:NAME`: a function that yields what `get_example_inputs()` may return."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tunemill.accuracy.numbers import as_array
from tunemill.bundle.nesting import is_tensor
from tunemill.config.user_code import load_function
from tunemill.errors import TunemillError
from tunemill.examples.batching import shapes_of
from tunemill.examples.items import Item
from tunemill.examples.readers.base import LABELS, Request
from tunemill.models.build import seed_everything
from tunemill.models.calls import as_call
from tunemill.support.text import one_line

READ_FACTOR = 8
"""A function may never end. It is read for this many times the examples that will be used."""


def read(request: Request) -> Iterator[Item]:
    rows = 0
    for number, inputs in enumerate(_yielded(request), start=1):
        item = _item(request, inputs, f"item {number} of {request.data}")
        yield item
        rows += request.batching.rows_in(shapes_of(item.inputs))
        if rows >= READ_FACTOR * request.most:
            return


def _yielded(request: Request) -> Iterator[Any]:
    data, number = request.data, 1
    try:
        seed_everything(request.entry.seed)
        items = load_function(data.path, data.function)()
        if is_tensor(items) or isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise TunemillError(
                f"{data} returned a {type(items).__name__}; yield each call's inputs"
            )
        for item in items:
            yield item
            number += 1
    except TunemillError:
        raise
    except (Exception, SystemExit) as error:  # the user's code, which may raise anything
        raise TunemillError(f"{data} raised {one_line(repr(error))} at item {number}") from error


def _item(request: Request, inputs: Any, origin: str) -> Item:
    labels = None
    takes_labels = any(each.name == LABELS for each in request.signature.parameters)
    if isinstance(inputs, Mapping) and LABELS in inputs and not takes_labels:
        labels, inputs = inputs[LABELS], {key: inputs[key] for key in inputs if key != LABELS}
    call = as_call(request.module, inputs)
    try:
        arrays = list(map(as_array, request.any_rows.bind(call.args, call.kwargs)))
    except TunemillError as error:
        raise TunemillError(f"{origin}: {error}") from None
    if labels is not None:
        labels = as_array(labels) if is_tensor(labels) else np.asarray(labels)
    return request.item(arrays, labels, origin)
