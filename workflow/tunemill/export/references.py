"""The inputs that a model is checked on, and what PyTorch answers to them."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import torch

from tunemill.accuracy import gate
from tunemill.accuracy.cases import Case, CaseSet
from tunemill.errors import TunemillError
from tunemill.export.dependence import steady_outputs
from tunemill.export.snapshot import same
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.variations import candidates, is_continuous

CASES = 3
MAX_CASES = 6
"""More are added while the first few cannot tell right from wrong."""
_SHIFT = 2.0**-36
"""A relative change to inputs that alters how sums round. Its square is far below the last bit."""

log = logging.getLogger(__name__)


def run(module: torch.nn.Module, inputs: Tensors) -> Tensors:
    """On copies, since a model may write to its inputs, and return them or its own buffers."""
    return copied(module(*copied(inputs)))


def copied(tensors: Tensors) -> Tensors:
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def identical(first: Tensors, second: Tensors) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def collect(module: FlatModule, first: Case, draw: Callable[[int], Tensors]) -> list[Case]:
    cases, types = [first], [(each.shape, each.dtype) for each in first.inputs]
    for inputs in candidates(first.inputs, draw):
        is_new = not any(identical(inputs, case.inputs) for case in cases)
        if not is_new or [(each.shape, each.dtype) for each in inputs] != types:
            continue
        try:
            outputs = run(module, inputs)
        except TunemillError as error:  # from flattening the result: a bundle could not return it
            raise TunemillError(
                f"the form of the result changes with the input ({str(error).partition(';')[0]}); "
                "return tensors, not Python numbers or lists of changing length"
            ) from None
        except Exception as error:  # a variation may be outside what the model accepts
            log.warning("dropped a varied input, on which the model raised %r", error)
            continue
        if _finite(first.outputs) and not _finite(outputs):
            log.warning("dropped a varied input, on which the model's output is not finite")
            continue
        cases.append(Case(inputs, outputs))
        if len(cases) == MAX_CASES or (len(cases) >= CASES and _move_every_output(module, cases)):
            break
    return cases


def _move_every_output(module: FlatModule, cases: list[Case]) -> bool:
    if gate.blind_spot(cases):
        return False
    case_set = CaseSet(cases, steady_outputs=steady_outputs(module, cases))
    return not gate.dead_output(case_set, [""] * len(cases[0].outputs))


def with_exact_outputs(module: FlatModule, cases: Sequence[Case]) -> Sequence[Case]:
    """Add the answers in float64, which show how much of a difference is only rounding.

    This casts the module in place: a copy would double the memory, and some modules allow none.
    """
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        module.double()
        return [dataclasses.replace(case, exact=_exact(module, case)) for case in cases]
    except Exception as error:  # fixed dtypes in the model's code, or no float64 kernel
        log.warning("the model does not run in float64, so rounding gets no allowance: %r", error)
        return cases
    finally:
        torch.set_default_dtype(default)


def _exact(module: FlatModule, case: Case) -> Tensors:
    """A float64 input has no wider type to compare with. It is shifted a little up and down
    instead: in the mean of the two runs the shifts cancel, and only the rounding differs."""
    shifts = (_SHIFT, -_SHIFT) if any(map(_can_shift, case.inputs)) else (0.0,)
    runs = [run(module, tuple(_widened(each, shift) for each in case.inputs)) for shift in shifts]
    for outputs in runs:
        if [output.shape for output in outputs] != [output.shape for output in case.outputs]:
            raise TunemillError("its outputs change shape")
    pairs = zip(runs[0], runs[-1], strict=True)
    return tuple(a if a is b or not a.is_floating_point() else a / 2 + b / 2 for a, b in pairs)


def _can_shift(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float64 and is_continuous(tensor)


def _widened(tensor: torch.Tensor, shift: float) -> torch.Tensor:
    if _can_shift(tensor):
        nudged = tensor.nextafter(2 * tensor)
        return torch.where(tensor == tensor.round(), tensor, nudged + nudged * shift)
    return tensor.double() if tensor.is_floating_point() else tensor


def _finite(tensors: Tensors) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
