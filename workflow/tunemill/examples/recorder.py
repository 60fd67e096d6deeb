"""Asking PyTorch for its answers to the examples, and storing them."""

import itertools
import logging
import time
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from tunemill.accuracy.cases import Case
from tunemill.bundle.structure import Signature
from tunemill.errors import TunemillError
from tunemill.examples.batching import Arrays, Batching, shapes_of
from tunemill.examples.items import Item
from tunemill.examples.plan import Sides
from tunemill.examples.probe import Cost
from tunemill.examples.store import (
    Example,
    Split,
    StoredCall,
    append_arrays,
    append_call,
)
from tunemill.examples.user_metric import Run
from tunemill.export import references
from tunemill.models.calls import FlatModule
from tunemill.runtime.tensors import to_numpy, to_torch
from tunemill.support.text import one_line, some_of

MAX_CPU_SECONDS = 240
"""For a model whose cost is not in products that can be counted. Later calls are left out."""
MIN_CALLS = 2
MAX_STRICT_CALLS = 64
STRICT_SHARE = 1 / 64
"""Of the limits on PyTorch's answers: the calls of the float32 gate, which also run in float64."""

log = logging.getLogger(__name__)


class Recorder:
    """Asks PyTorch, and writes each call to the file at once."""

    def __init__(
        self,
        run: Run,
        signature: Signature,
        batching: Batching,
        typical: Case,
        is_real: bool,
        file: BinaryIO,
    ) -> None:
        self._run, self._signature, self._batching = run, signature, batching
        self._typical, self._is_real, self._file = typical, is_real, file
        self._deadline = time.process_time() + MAX_CPU_SECONDS

    def split(self, sides: Sides, cost: Cost) -> Split:
        calibration: list[StoredCall] = []
        held_out: list[StoredCall] = []
        for number, pair in enumerate(itertools.zip_longest(sides.calibration, sides.held_out)):
            if number >= MIN_CALLS and time.process_time() > self._deadline:
                log.warning("PyTorch is slow on this model, so each side has %d calls", number)
                break
            for item, side in zip(pair, (calibration, held_out), strict=True):
                if item and (call := self.call(item)):
                    side.append(call)
        if not calibration:
            raise TunemillError("the model accepts none of its varied example inputs; give `data`")
        calls = [*held_out, *calibration] if self._is_real else []
        share = cost.share([each.shape for each in calibration[0].inputs])
        count = min(max(int(STRICT_SHARE / (share or 1e-9)), MIN_CALLS), MAX_STRICT_CALLS)
        return Split(
            calibration=tuple(calibration), held_out=tuple(held_out), strict=tuple(calls[:count])
        )

    def call(self, item: Item) -> StoredCall | None:
        """None for a made-up input that the model does not accept."""
        size = self._batching.rows_in(shapes_of(item.inputs))
        try:
            outputs = self._answer(item)
        except TunemillError as error:
            if not self._is_real:
                log.warning("dropped: %s", error)
                return None
            for part in item.parts:  # so that the error names the one example that is at fault
                self._answer(replace(part, inputs=self._batching.filled(part.inputs, size)))
            raise
        rows = size - item.filler
        return append_call(
            self._file, Example(item.inputs, outputs, item.labels, rows, item.filler)
        )

    def with_exact_outputs(self, split: Split, module: FlatModule) -> Split:
        if not split.strict:
            return split
        self._file.flush()
        memory = np.memmap(self._file.name, np.uint8, mode="c")
        examples = [call.example(memory) for call in split.strict]
        cases = [Case(each.inputs, each.outputs).converted(to_torch) for each in examples]
        strict = []
        for call, case in zip(
            split.strict, references.with_exact_outputs(module, cases), strict=True
        ):
            exact = case.exact and append_arrays(self._file, list(map(to_numpy, case.exact)))
            strict.append(call.model_copy(update={"exact": exact}))
        return split.model_copy(update={"strict": tuple(strict)})

    def _answer(self, item: Item) -> Arrays:
        try:
            outputs = tuple(self._run(item.inputs))
        except Exception as error:  # the model's own code, which may raise anything
            raise TunemillError(
                f"the model raises {one_line(repr(error), 200)} on {item.origin}; "
                f"check its values ({self._ranges(item)})"
            ) from error
        for info, output, usual in zip(
            self._signature.outputs, outputs, self._typical.outputs, strict=True
        ):
            if np.isfinite(usual).all() and np.isnan(output).any():
                raise TunemillError(
                    f"PyTorch's {info.name} holds NaN on {item.origin}; "
                    f"check its values ({self._ranges(item)})"
                )
        return outputs

    def _ranges(self, item: Item) -> str:
        described = [
            f"{info.name} holds NaN"
            if np.isnan(x).any()
            else f"{info.name} is {float(x.min()):g} to {float(x.max()):g}"
            for info, x in zip(self._signature.inputs, item.inputs, strict=True)
            if x.size and not np.iscomplexobj(x)
        ]
        return some_of(described, 4)
