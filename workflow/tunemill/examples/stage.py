"""The examples stage: a model's data becomes calls, with PyTorch's answers to them."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from tunemill.accuracy.cases import Case
from tunemill.bundle.structure import Signature
from tunemill.config.quality import QualityConfig
from tunemill.errors import ModelError, TunemillError
from tunemill.examples import user_metric
from tunemill.examples.batching import Arrays, Batching, Shapes, shapes_of
from tunemill.examples.items import Item, stretched
from tunemill.examples.plan import Sides, most_examples, plan_data
from tunemill.examples.probe import Cost, find_batching
from tunemill.examples.readers.base import Request
from tunemill.examples.store import (
    INFO_FILE,
    TENSORS_FILE,
    Example,
    Examples,
    ExamplesInfo,
    Scores,
    Split,
    StoredCall,
    append_arrays,
    append_call,
)
from tunemill.examples.synthetic import plan_example_inputs
from tunemill.examples.top1 import TopClasses
from tunemill.examples.user_metric import Run, ScoredModel
from tunemill.export import references
from tunemill.export.exported import STATE_FILE, Exported
from tunemill.export.stage import faults_as
from tunemill.models.build import build
from tunemill.models.calls import FlatModule
from tunemill.models.data import DataSource
from tunemill.runtime.tensors import to_numpy, to_torch
from tunemill.support.text import one_line, some_of

MAX_CPU_SECONDS = 240
"""For a model whose cost is not in products that can be counted. Later calls are left out."""
MIN_CALLS = 2
MAX_STRICT_CALLS = 64
STRICT_SHARE = 1 / 32
"""Of the limits on PyTorch's answers: the calls of the float32 gate, which also run in float64."""

log = logging.getLogger(__name__)


@torch.no_grad()
def make_examples(
    export: Path, data: DataSource | None, quality: QualityConfig | None, out: Path
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    exported = Exported(export)
    with faults_as("fail_load"):
        with (out / TENSORS_FILE).open("wb") as file:
            info = _write(exported, data, quality, file)
        info.write(out / INFO_FILE)
        can_keep = not quality or quality.metric != "top1" or _check_top1(Examples(out))
    if not can_keep:
        raise ModelError(
            "unchecked",
            f"the float32 model gets no label right in a half of {data}, so top1 has nothing "
            "to keep; use pretrained weights, or correct or remove the labels",
        )
    if info.scores and not (math.isfinite(info.scores.float32) and info.scores.float32):
        raise ModelError(
            "unchecked",
            f"the metric gives the float32 model a score of {info.scores.float32:g}, of which no "
            "share can be kept; make it finite and other than zero",
        )


def _write(
    exported: Exported, data: DataSource | None, quality: QualityConfig | None, file: BinaryIO
) -> ExamplesInfo:
    entry, signature = exported.info.entry, exported.info.signature
    loaded = build(entry, state=exported.folder / STATE_FILE)
    module = FlatModule(loaded.module, signature)

    def run(inputs: Arrays) -> Arrays:
        return tuple(map(to_numpy, references.run(module, tuple(map(to_torch, inputs)))))

    at_samples = [Exported(sample).arrays() for sample in exported.samples]
    typical = (at_samples[-1] if at_samples else exported.arrays())[0]
    batching = find_batching(run, signature, [*exported.arrays(), *itertools.chain(*at_samples)])
    cost = Cost.of(run, typical)
    if data:
        smallest = signature.input_shapes(
            {each.name: each.samples[0] for each in signature.dimensions}
        )
        most = most_examples(cost, smallest, batching)
        plan = plan_data(Request(data, entry, loaded.module, signature, batching, most), cost)
    else:
        plan = plan_example_inputs(exported, loaded, cost)
    recorder = _Recorder(run, signature, batching, typical, data is not None, file)
    splits = [recorder.split(sides, cost) for sides in itertools.chain([plan.own], plan.samples)]
    other_sizes = tuple(filter(None, map(recorder.call, plan.other_sizes)))
    function = quality.function if quality else None
    scores = _scores(function, run, signature, batching, typical) if function else None
    # This comes last, since it casts the model to float64.
    own, *samples = (recorder.with_exact_outputs(split, module) for split in splits)
    file.write(b"\0")  # an empty file cannot be mapped
    return ExamplesInfo(
        signature=signature,
        batching=batching,
        is_real=data is not None,
        own=own,
        samples=tuple(samples),
        other_sizes=other_sizes,
        scores=scores,
        size=file.tell(),
    )


class _Recorder:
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
        return Split(calibration=calibration, held_out=held_out, strict=calls[:count])

    def call(self, item: Item) -> StoredCall | None:
        """None for a made-up input that the model does not accept."""
        try:
            outputs = self._answer(item)
        except TunemillError as error:
            if self._is_real:
                raise
            log.warning("dropped: %s", error)
            return None
        rows = self._batching.rows_in(shapes_of(item.inputs)) - item.filler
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
        strict = [
            call.model_copy(
                update={"exact": append_arrays(self._file, list(map(to_numpy, case.exact)))}
            )
            if case.exact
            else call
            for call, case in zip(
                split.strict, references.with_exact_outputs(module, cases), strict=True
            )
        ]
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


def _scores(
    function: tuple[Path, str], run: Run, signature: Signature, batching: Batching, typical: Case
) -> Scores:
    @functools.lru_cache(maxsize=16)
    def fixed_answer(shapes: Shapes) -> Sequence[np.ndarray]:
        return run(tuple(map(stretched, typical.inputs, shapes)))

    float32 = user_metric.score(function, ScoredModel(run, signature, batching))
    constant = ScoredModel(lambda inputs: fixed_answer(shapes_of(inputs)), signature, batching)
    try:
        return Scores(float32=float32, constant=user_metric.score(function, constant))
    except TunemillError as error:  # such as a correlation, of values that do not vary
        log.info("the metric refuses a model with one fixed answer: %s", error)
        return Scores(float32=float32, constant=None)


def _check_top1(examples: Examples) -> bool:
    """Raises if the outputs or the labels do not suit it. False if it has nothing to keep."""
    sides = [side for side in (examples.calibration, examples.held_out) if side]
    counts = [TopClasses(examples.info.signature) for _ in sides]
    for side, count in zip(sides, counts, strict=True):
        for example in side:
            count.add(example.outputs, example)
    return all(count.float32_right for count in counts)
