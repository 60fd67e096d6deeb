"""The examples stage: a model's data becomes calls, with PyTorch's answers to them."""

import functools
import itertools
import logging
import math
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
from tunemill.examples.items import stretched
from tunemill.examples.plan import most_examples, plan_data
from tunemill.examples.probe import Cost, find_batching
from tunemill.examples.readers.base import Request
from tunemill.examples.recorder import Recorder
from tunemill.examples.store import (
    INFO_FILE,
    TENSORS_FILE,
    Examples,
    ExamplesInfo,
    Scores,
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
    recorder = Recorder(run, signature, batching, typical, data is not None, file)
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
