"""Put a runner through the accuracy gate, on all the cases of an exported model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tunemill.accuracy import gate
from tunemill.accuracy.cases import Case
from tunemill.accuracy.numbers import as_array
from tunemill.bundle.dimensions import describe_sizes
from tunemill.export.exported import Exported


def check(
    run: Callable[[tuple[Any, ...]], Sequence[Any]],
    exported: Exported,
    metric: gate.Metric = "auto",
    save_to: Path | None = None,
) -> gate.Verdict:
    """Judge `run`, from flat NumPy inputs to flat outputs. Failing tensors go to `save_to`."""
    if not exported.info.repeatable:
        return gate.Verdict(
            "unchecked",
            "PyTorch itself answers differently from call to call; "
            "remove randomness and state from the model's evaluation mode",
        )
    case_set, signature = exported.case_set(), exported.info.signature
    outputs = [tensor.name for tensor in signature.outputs]
    verdicts = []
    for number, (which, case) in enumerate(case_set.described().items()):
        actual = run(tuple(array.copy() for array in case.inputs))
        if signature.dimensions:
            which = f"at {describe_sizes(signature.sizes_of([x.shape for x in case.inputs]))}"
        names, skipped = [f"{name} {which}" for name in outputs], case.skipped_outputs
        verdict = gate.compare(actual, case.outputs, case.exact, metric, names, skipped)
        # A fixed tolerance does not fit the scale of a hard input, so it may also pass by `auto`.
        # If it passes, its errors stay out of the figures, where they would hide the usual ones.
        is_hard = number >= len(case_set.cases)
        if is_hard and (
            verdict.passed or gate.compare(actual, case.outputs, skipped=skipped).passed
        ):
            continue
        verdicts.append(verdict)
        if save_to is not None and verdict.status == "fail_accuracy":
            _save_failure(save_to, case, actual)
            save_to = None  # only the first failure, which is the one that the reason names
    verdict = gate.worst(verdicts)
    if not verdict.passed:
        return verdict
    reason = gate.blind_spot(case_set.cases, metric) or gate.dead_output(case_set, outputs, metric)
    return replace(verdict, status="unchecked", reason=reason) if reason else verdict


def _save_failure(file: Path, case: Case, actual: Sequence[Any]) -> None:
    tensors = {}
    for role, group in {"input": case.inputs, "expected": case.outputs, "actual": actual}.items():
        for index, array in enumerate(map(as_array, group)):
            if np.iscomplexobj(array):
                array = np.stack([array.real, array.imag], axis=-1)
            tensors[f"{role}.{index}"] = np.array(array, order="C")
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, file)
