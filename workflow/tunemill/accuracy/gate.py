"""The accuracy gate: are a compiled model's answers PyTorch's?"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from tunemill.bundle.dimensions import describe_sizes
from tunemill.export.exported import Case, CaseSet, Exported
from tunemill.runtime.tensors import to_numpy

Metric = Literal["auto", "allclose", "cosine"]
Outcome = Literal["pass", "unchecked", "fail_accuracy"]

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
"""Unless PyTorch's own is such a part of the scale that a wrong answer could hide in it."""
MASK_MAGNITUDE = 9e3
"""Models mark masked scores with -1e4, -1e9 or the dtype's lowest value."""

_SEVERITY = ("pass", "unchecked", "fail_accuracy")


@dataclass(frozen=True)
class Verdict:
    status: Outcome
    reason: str | None = None
    max_error: float | None = None
    """The largest absolute difference between numbers that are finite in both."""
    cosine: float | None = None
    """The lowest of any output."""

    @property
    def passed(self) -> bool:
        return self.status == "pass"


def check(
    run: Callable[[tuple[Any, ...]], Sequence[Any]],
    exported: Exported,
    metric: Metric = "auto",
    save_to: Path | None = None,
) -> Verdict:
    """Judge `run`, from flat NumPy inputs to flat outputs. Failing tensors go to `save_to`."""
    if not exported.info.repeatable:
        return Verdict(
            "unchecked",
            "PyTorch itself answers differently from call to call; "
            "remove randomness and state from the model's evaluation mode",
        )
    checks, signature = exported.case_set(), exported.info.signature
    outputs = [tensor.name for tensor in signature.outputs]
    verdicts: list[Verdict] = []
    for number, (which, case) in enumerate(checks.described().items()):
        actual = run(tuple(array.copy() for array in case.inputs))
        if signature.dimensions:
            which = f"at {describe_sizes(signature.sizes_of([x.shape for x in case.inputs]))}"
        names = [f"{name} {which}" for name in outputs]
        verdict = compare(actual, case.outputs, case.exact, metric, names, case.skipped_outputs)
        # Hard inputs are chosen by the rule of `auto`, and a fixed tolerance does not fit their
        # scale. Their errors would also drown those of the ordinary inputs in the figures.
        if number >= len(checks.cases) and (
            verdict.passed or compare(actual, case.outputs, skipped=case.skipped_outputs).passed
        ):
            continue
        verdicts.append(verdict)
        if save_to is not None and verdict.status == "fail_accuracy":
            _save_failure(save_to, case, actual)
            save_to = None  # only the first failure, which is the one that the reason names
    verdict = _worst(verdicts)
    if verdict.passed:
        reason = blind_spot(checks.cases, metric) or dead_output(checks, outputs, metric)
        if reason:
            return Verdict("unchecked", reason, verdict.max_error, verdict.cosine)
    return verdict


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
        precise = _array(exact[index]) if exact else None
        pair = _array(actual[index]), _array(expected[index])
        verdicts.append(_compare_output(name, *pair, precise, metric))
    return _worst(verdicts)


def blind_spot(cases: Sequence[Case], metric: Metric = "auto") -> str | None:
    """Why passing on these cases would prove nothing: a plainly wrong answer passes too."""
    fix = "use pretrained weights, or example inputs that move the output"
    outputs = [[_array(output) for output in case.outputs] for case in cases]
    if not any(np.isfinite(output).any() for case in outputs for output in case):
        return f"PyTorch's outputs hold no finite number; {fix}"
    # Related inputs often give outputs within a cosine of 0.99, and yet lively ones.
    metric = "auto" if metric == "cosine" else metric

    def passes(answer: Sequence[Any], case: Case) -> bool:
        return compare(answer, case.outputs, case.exact, metric).passed

    zeros = [[np.zeros_like(output) for output in case] for case in outputs]
    if all(map(passes, zeros, cases)):
        return f"PyTorch's outputs are so small that zeros would pass; {fix}"
    if all(map(passes, itertools.repeat(outputs[0]), cases[1:])):
        return f"PyTorch gives the same outputs for every input tried; {fix}"
    return None


def dead_output(checks: CaseSet, names: Sequence[str], metric: Metric = "auto") -> str | None:
    """The blind spot of any one output that is computed from the inputs."""
    if checks.steady_outputs is None:
        return None
    for index, name in enumerate(names):
        if index in checks.steady_outputs:
            continue
        alone = [
            Case((), (case.outputs[index],), case.exact and (case.exact[index],))
            for case in checks.cases
        ]
        hard = (case for case in checks.hard.values() if _is_evidence(case, index))
        alone += [Case((), (case.outputs[index],)) for case in hard]
        if blind_spot(alone, metric):
            return (
                f"one fixed answer for {name} would pass on every input tried, though it is "
                "computed from them; use pretrained weights, or example inputs that move it, "
                "or do not return it"
            )
    return None


def _is_evidence(case: Case, index: int) -> bool:
    """NaN gets through even a product with zero, to the output or to an `argmax` before it."""
    output = _array(case.outputs[index])
    if index in case.skipped_outputs or not np.isfinite(output).all():
        return False
    return output.dtype.kind not in "iu" or not any(np.isnan(_array(x)).any() for x in case.inputs)


def _compare_output(
    name: str, actual: np.ndarray, expected: np.ndarray, exact: np.ndarray | None, metric: Metric
) -> Verdict:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Verdict("fail_accuracy", f"{name} is {found}, where PyTorch's is {wanted}")
    got, want = _widened(actual), _widened(expected)
    finite = np.isfinite(got) & np.isfinite(want)
    odd_ones_match = np.array_equal(got[~finite], want[~finite], equal_nan=True)
    got, want = got[finite], want[finite]
    ordinary = _unmasked(want)
    error = _largest(got - want)
    cosine = _cosine(got[ordinary], want[ordinary])

    def verdict(status: Outcome, fault: str) -> Verdict:
        return Verdict(status, None if status == "pass" else f"{name} {fault}", error, cosine)

    def verdict_if(passed: Any, fault: str) -> Verdict:
        return verdict("pass" if passed else "fail_accuracy", fault)

    if not odd_ones_match:
        return verdict("fail_accuracy", "differs from PyTorch's in where it is NaN or infinite")
    fraction = SCALE_FRACTIONS.get(expected.dtype.name)
    if fraction is None:
        wrong = np.count_nonzero(actual != expected)
        return verdict_if(wrong == 0, f"differs from PyTorch's in {wrong} of {actual.size} values")
    if metric == "allclose":
        close = np.allclose(got, want, rtol=ALLCLOSE_TOLERANCE, atol=ALLCLOSE_TOLERANCE)
        return verdict_if(close, f"is off by up to {error:.3g}, beyond allclose's 1e-4")
    if not np.allclose(got[~ordinary], want[~ordinary], rtol=fraction):
        return verdict("fail_accuracy", f"is off by up to {error:.3g} in its masked values")
    if metric == "cosine":
        return verdict_if(cosine >= MIN_COSINE, f"has a cosine of {cosine:.4f} with PyTorch's")

    got, want = got[ordinary], want[ordinary]
    scale = _largest(want)
    fault = f"is off by up to {error:.3g}, where PyTorch's values reach {scale:.3g}"
    close = _largest(got - want) <= fraction * scale
    if close or exact is None:
        return verdict_if(close, fault)
    truth = _widened(exact)[finite][ordinary]
    rounding = _largest(want - truth)
    explained = _largest(got - truth) <= ROUNDING_FACTOR * rounding
    if explained and rounding > MAX_ROUNDING * scale:
        return verdict("unchecked", f"{fault}, but PyTorch's own rounding error is {rounding:.3g}")
    return verdict_if(explained, fault)


def _unmasked(values: np.ndarray) -> np.ndarray:
    """Leaves out mask values, beside which any error in the real numbers would look small."""
    magnitudes = np.abs(values)
    small = magnitudes < MASK_MAGNITUDE
    largest_small = _largest(magnitudes[small])
    stand_apart = 0 < 10 * largest_small < magnitudes[~small].min(initial=np.inf)
    return small if stand_apart else np.ones_like(small)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    scales = _largest(first), _largest(second)
    if 0 in scales:
        return float(scales[0] == scales[1])
    first, second = first / scales[0], second / scales[1]
    cosine = np.vdot(first, second).real / (np.linalg.norm(first) * np.linalg.norm(second))
    return min(float(cosine), 1.0)


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0))


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64).reshape(-1)


def _array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor) if isinstance(tensor, np.ndarray | np.generic) else to_numpy(tensor)


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    if not verdicts:
        return Verdict("pass")
    worst = max(verdicts, key=lambda verdict: _SEVERITY.index(verdict.status))
    errors = [verdict.max_error for verdict in verdicts if verdict.max_error is not None]
    cosines = [verdict.cosine for verdict in verdicts if verdict.cosine is not None]
    return Verdict(
        worst.status, worst.reason, max(errors, default=None), min(cosines, default=None)
    )


def _save_failure(file: Path, case: Case, actual: Sequence[Any]) -> None:
    tensors = {}
    for role, group in {"input": case.inputs, "expected": case.outputs, "actual": actual}.items():
        for index, tensor in enumerate(group):
            array = _array(tensor)
            if np.iscomplexobj(array):
                array = np.stack([array.real, array.imag], axis=-1)
            tensors[f"{role}.{index}"] = np.array(array, order="C")
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, file)
