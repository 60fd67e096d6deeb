"""What a few calls show about a model: how it is batched, and what an example costs."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tunemill.accuracy import gate
from tunemill.accuracy.cases import Case
from tunemill.bundle.structure import Signature
from tunemill.examples.batching import Arrays, Batching, shapes_of
from tunemill.examples.items import Item, key_of
from tunemill.examples.user_metric import Run
from tunemill.support.text import MEBIBYTE

MAX_FLOPS = 3e12
MAX_INPUT_BYTES = 256 * MEBIBYTE
MAX_OUTPUT_BYTES = 1024 * MEBIBYTE
"""For PyTorch's answers to one set of examples. These are counted and not timed, so that every
machine calibrates on the same examples, and arrives at the same kernels."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cost:
    """The share of the limits that one element of the inputs takes."""

    per_element: float

    @classmethod
    def of(cls, run: Run, case: Case) -> "Cost":
        # Otherwise torch 2.14's profiler logs an error on a machine that has no GPU.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.autograd.profiler.profile(with_flops=True) as profile:
            run(case.inputs)
        flops = sum(event.flops or 0 for event in profile.function_events)
        inputs, outputs = (sum(x.nbytes for x in each) for each in (case.inputs, case.outputs))
        share = max(flops / MAX_FLOPS, inputs / MAX_INPUT_BYTES, outputs / MAX_OUTPUT_BYTES)
        return cls(share / _elements(shapes_of(case.inputs)))

    def share(self, shapes: Sequence[Sequence[int]]) -> float:
        return self.per_element * _elements(shapes)

    def subset(self, items: Iterable[Item], most: int, least: int, seed: int) -> list[Item]:
        """The distinct items with the lowest keys, within the limits. That is a seeded subset in
        a seeded order, and finding it holds no other item."""
        kept: dict[bytes, Item] = {}
        share = 0.0
        for item in items:
            if kept.setdefault(key_of(item.inputs, seed), item) is item:
                share += self.share(shapes_of(item.inputs))
            while len(kept) > most or (share > 1 and len(kept) > least):
                share -= self.share(shapes_of(kept.pop(max(kept)).inputs))
        return [kept[key] for key in sorted(kept)]

    def within(self, items: Iterable[Item], share: float, least: int) -> list[Item]:
        """The first items that fit in that share of the limits."""
        kept: list[Item] = []
        for item in items:
            share -= self.share(shapes_of(item.inputs))
            if share < 0 and len(kept) >= least:
                break
            kept.append(item)
        return kept


def _elements(shapes: Sequence[Sequence[int]]) -> int:
    return max(sum(int(np.prod(shape)) for shape in shapes), 1)


def find_batching(run: Run, signature: Signature, cases: Sequence[Case]) -> Batching:
    """As for `batch_size`, the batch is axis 0 of the first input, and of those as long."""
    shapes = [info.shape for info in signature.inputs]
    first = next((at for at, shape in enumerate(shapes) if shape), None)
    if first is None or not shapes[first][0]:
        return Batching()
    size = shapes[first][0]
    leading = {at: each for each in signature.dimensions for at, axis in each.axes if axis == 0}
    if dimension := leading.get(first):
        if any(axis for _, axis in dimension.axes):
            return Batching()
        inputs = [at for at, _ in dimension.axes]
        size = min(max(size, dimension.min), dimension.max)
    else:
        inputs = [
            at for at, shape in enumerate(shapes) if shape[:1] == (size,) and at not in leading
        ]
    batching = Batching(size=size, inputs=tuple(inputs))
    several = [case for case in cases if len(case.inputs[first]) > 1] or cases
    smallest = min(reversed(several), key=lambda case: _elements(shapes_of(case.inputs)))
    if _has_independent_rows(run, batching, smallest):
        return batching.model_copy(update={"independent": True})
    return Batching() if dimension else batching


def _has_independent_rows(run: Run, batching: Batching, case: Case) -> bool:
    """Whether the last row has the same answers when every row is a copy of it."""
    rows = batching.rows_in(shapes_of(case.inputs))
    if any(output.shape[:1] != (rows,) for output in case.outputs):
        return False
    last = np.full(rows, rows - 1)
    copies: Arrays = batching.take(case.inputs, last)
    try:
        return gate.compare(run(copies), [output[last] for output in case.outputs]).passed
    except Exception as error:  # the model's own code, which may raise anything
        log.warning("the model refuses a batch of equal rows: %r", error)
        return False
