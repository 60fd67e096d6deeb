"""The accuracy gate: are a compiled model's answers PyTorch's?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from tunemill.accuracy.cases import Case, CaseSet
from tunemill.accuracy.numbers import as_array, describe, difference, largest, unmasked

Metric = Literal["auto", "allclose", "cosine"]
GateStatus = Literal["pass", "unchecked", "fail_accuracy"]
"""From best to worst."""

ALLCLOSE_TOLERANCE = 1e-4
MIN_COSINE = 0.99
SCALE_FRACTIONS = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 4e-3,
    "bfloat16": 2e-2,
}
"""`auto` passes an error below this part of the output's scale. Other dtypes must be equal."""
ROUNDING_FACTOR = 4
"""It also passes an error against float64 of up to this many times PyTorch's own."""
MAX_ROUNDING = 0.05
"""If PyTorch's own error is above this part of the scale, such an output is only `unchecked`."""


@dataclass(frozen=True)
class Verdict:
    status: GateStatus
    reason: str | None = None
    max_error: float | None = None
    """The largest absolute difference between numbers that are finite in both."""
    cosine: float | None = None
    """The lowest of any output."""
    quality: float | None = None
    """By the model's `quality.metric`, if it has one."""
    relative_error: float | None = None
    """The mean relative L2 error on held-out examples, of the worst output."""

    @property
    def passed(self) -> bool:
        return self.status == "pass"


def compare(
    actual: Sequence[Any],
    expected: Sequence[Any],
    exact: Sequence[Any] | None = None,
    metric: Metric = "auto",
    names: Sequence[str] | None = None,
    skipped: Sequence[int] = (),
) -> Verdict:
    """Compare the outputs of one call, as arrays or torch tensors. `exact` is a float64 run's."""
    if len(actual) != len(expected):
        return Verdict("fail_accuracy", f"{len(actual)} outputs, where PyTorch has {len(expected)}")
    verdicts = []
    for index in range(len(expected)):
        if index in skipped:
            continue
        name = names[index] if names else f"output {index}"
        precise = as_array(exact[index]) if exact else None
        pair = as_array(actual[index]), as_array(expected[index])
        verdicts.append(_compare_output(name, *pair, precise, metric))
    return worst(verdicts)


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The first of the worst status, with the worst figures of all."""
    if not verdicts:
        return Verdict("pass")
    first = max(verdicts, key=lambda verdict: get_args(GateStatus).index(verdict.status))
    errors = [verdict.max_error for verdict in verdicts if verdict.max_error is not None]
    cosines = [verdict.cosine for verdict in verdicts if verdict.cosine is not None]
    return Verdict(
        first.status, first.reason, max(errors, default=None), min(cosines, default=None)
    )


def blind_spot(cases: Sequence[Case], metric: Metric = "auto") -> str | None:
    """Why passing on these cases would prove nothing: a plainly wrong answer passes too."""
    fix = "use pretrained weights, or example inputs that move the output"
    outputs = [[as_array(output) for output in case.outputs] for case in cases]
    if not any(np.isfinite(output).any() for case in outputs for output in case):
        return f"PyTorch's outputs hold no finite number; {fix}"
    # Outputs that do depend on the input are often within a cosine of 0.99 of each other.
    metric = "auto" if metric == "cosine" else metric

    def passes(answer: Sequence[Any], case: Case) -> bool:
        return compare(answer, case.outputs, case.exact, metric).passed

    zeros = [[np.zeros_like(output) for output in case] for case in outputs]
    if all(map(passes, zeros, cases)):
        return f"PyTorch's outputs are so small that zeros would pass; {fix}"
    if all(map(passes, itertools.repeat(outputs[0]), cases[1:])):
        return f"PyTorch gives the same outputs for every input tried; {fix}"
    return None


def dead_output(case_set: CaseSet, names: Sequence[str], metric: Metric = "auto") -> str | None:
    """The blind spot of any one output that is computed from the inputs."""
    if case_set.steady_outputs is None:
        return None
    for index, name in enumerate(names):
        if index in case_set.steady_outputs:
            continue
        alone = [
            Case((), (case.outputs[index],), case.exact and (case.exact[index],))
            for case in case_set.cases
        ]
        hard = (case for case in case_set.hard.values() if _is_evidence(case, index))
        alone += [Case((), (case.outputs[index],)) for case in hard]
        if blind_spot(alone, metric):
            return (
                f"one fixed answer for {name} would pass on every input tried, though it is "
                "computed from them; use pretrained weights, or example inputs that move it, "
                "or do not return it"
            )
    return None


def _is_evidence(case: Case, index: int) -> bool:
    """Whether a hard case can show that an output depends on the input. One with NaN cannot:
    NaN survives even a product with zero, and reaches the output or an `argmax` before it."""
    output = as_array(case.outputs[index])
    if index in case.skipped_outputs or not np.isfinite(output).all():
        return False
    return output.dtype.kind not in "iu" or not any(
        np.isnan(as_array(x)).any() for x in case.inputs
    )


def _compare_output(
    name: str, actual: np.ndarray, expected: np.ndarray, exact: np.ndarray | None, metric: Metric
) -> Verdict:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        fault = f"is {describe(actual)}, where PyTorch's is {describe(expected)}"
        return Verdict("fail_accuracy", f"{name} {fault}")
    got, want = _widened(actual), _widened(expected)
    finite = np.isfinite(got) & np.isfinite(want)
    ordinary = finite.copy()
    ordinary[finite] = unmasked(want[finite])
    error, cosine = largest(got[finite] - want[finite]), _cosine(got[ordinary], want[ordinary])

    def verdict(is_wrong: Any, fault: str, status: GateStatus = "fail_accuracy") -> Verdict:
        if is_wrong:
            return Verdict(status, f"{name} {fault}", error, cosine)
        return Verdict("pass", None, error, cosine)

    if difference(got[~finite], want[~finite], absolute=0):
        return verdict(True, "differs from PyTorch's in where it is NaN or infinite")
    fraction = SCALE_FRACTIONS.get(expected.dtype.name)
    if fraction is None:
        wrong = np.count_nonzero(actual != expected)
        return verdict(wrong, f"differs from PyTorch's in {wrong} of {actual.size} values")
    off = f"is off by up to {error:.3g}"
    if metric == "allclose":
        is_off = difference(got, want, ALLCLOSE_TOLERANCE, ALLCLOSE_TOLERANCE)
        return verdict(is_off, f"{off}, beyond allclose's 1e-4")
    if difference(got[~ordinary], want[~ordinary], absolute=0, relative=fraction):
        return verdict(True, f"{off} in its masked values")
    if metric == "cosine":
        return verdict(not cosine >= MIN_COSINE, f"has a cosine of {cosine:.4f} with PyTorch's")

    got, want = got[ordinary], want[ordinary]
    scale = largest(want)
    fault = f"{off}, where PyTorch's values reach {scale:.3g}"
    is_off = difference(got, want, fraction * scale)
    if not is_off or exact is None:
        return verdict(is_off, fault)
    truth = _widened(exact)[ordinary]
    rounding = largest(want - truth)
    if not largest(got - truth) <= ROUNDING_FACTOR * rounding:
        return verdict(True, fault)
    fault += f", but PyTorch's own rounding error is {rounding:.3g}"
    return verdict(rounding > MAX_ROUNDING * scale, fault, "unchecked")


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    scales = largest(first), largest(second)
    if 0 in scales:
        return float(scales[0] == scales[1])
    first, second = first / scales[0], second / scales[1]
    cosine = np.vdot(first, second).real / (np.linalg.norm(first) * np.linalg.norm(second))
    return min(float(cosine), 1.0)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64).reshape(-1)
