"""Padded, constant and extreme inputs, made from a model's example."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from tunemill.accuracy.cases import Case
from tunemill.accuracy.numbers import MASK_MAGNITUDE
from tunemill.export import references
from tunemill.export.conditioning import (
    Hardness,
    IllConditioned,
    PerturbedRounding,
    unstable_outputs,
)
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.variations import is_integer
from tunemill.support.text import one_line

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_PAD_TOKENS = 3
_MOST_INTEGER_INPUTS = 4
_TINY = 2.0**-30
_LARGE = {torch.float16: 8.0}
_LARGE_OTHERWISE = 256.0
"""Enough to saturate activations and overflow a plain `exp`, and far from overflowing a square."""
_EXTREME = _LARGE_VALUES, _NAN, _INFINITIES, _LIMITS = (
    "large values",
    "NaN",
    "infinities",
    "integers at their limits",
)

log = logging.getLogger(__name__)


def pad_tokens(model: nn.Module, program: ExportedProgram | None) -> list[int]:
    """Likely pad tokens: what the model compares integers with and its `padding_idx`, else 0."""
    comparisons = (torch.ops.aten.eq.Scalar, torch.ops.aten.ne.Scalar)
    compared = [
        node.args[1]
        for node in (program.graph.nodes if program else ())
        if node.target in comparisons and is_integer(node.args[0].meta["val"])
    ]
    declared = [getattr(module, "padding_idx", None) for module in model.modules()]
    tokens = [token for token in (*compared, *declared) if type(token) is int]
    return list(dict.fromkeys(tokens))[:_MOST_PAD_TOKENS] or [0]


def collect(module: FlatModule, first: Case, pads: Sequence[int], extreme: bool) -> dict[str, Case]:
    """The hard inputs on which PyTorch's answer is well defined, by what they hold.

    Set `extreme` only if the model's Python code reads no values; else NaN might loop it forever.
    """
    cases: dict[str, Case] = {}
    for name, inputs, hardness in _candidates(first.inputs, pads):
        known = (first, *cases.values())
        if (hardness == "extreme" and not extreme) or any(
            _same_bits(inputs, each.inputs) for each in known
        ):
            continue
        try:
            with PerturbedRounding(inputs, hardness), torch.jit.optimized_execution(False):
                perturbed = references.run(module, inputs)
            outputs = references.run(module, inputs)
            allowed = _odd_values((*inputs, *first.outputs))
            odd = [at for at, output in enumerate(outputs) if _odd_values((output,)) - allowed]
            case = _without(Case(inputs, outputs), odd, name, "NaN or infinity is new")
            moved = unstable_outputs(outputs, perturbed)
            cases[name] = _without(case, moved, name, "other rounding changes the answer")
        except Exception as error:  # the model's own code may refuse the input in any way
            log.info("dropped the input with %s: %s", name, one_line(str(error), 200))
    return cases


def confirmed_in_float64(module: FlatModule, cases: Mapping[str, Case]) -> dict[str, Case]:
    """Skips the outputs that float64 shows to be rounding noise, such as instance norm's on a
    constant row. This casts the module in place."""
    confirmed = {}
    for name, case in cases.items():
        # Float64 overflows at other values, so it is no reference for the extreme inputs.
        if name.startswith(_EXTREME):
            confirmed[name] = case
            continue
        (precise,) = references.with_exact_outputs(module, [case])
        moved = unstable_outputs(case.outputs, precise.exact or case.outputs)
        try:
            confirmed[name] = _without(case, moved, name, "float64 gives another answer")
        except IllConditioned as error:
            log.info("dropped the input with %s: %s", name, error)
    return confirmed


def _without(case: Case, outputs: Sequence[int], name: str, reason: str) -> Case:
    skipped = tuple(sorted({*case.skipped_outputs, *outputs}))
    if len(skipped) == len(case.outputs):
        raise IllConditioned(reason)
    if outputs:
        log.info("outputs %s do not count on the input with %s: %s", list(outputs), name, reason)
    return dataclasses.replace(case, skipped_outputs=skipped)


def _candidates(first: Tensors, pads: Sequence[int]) -> Iterator[tuple[str, Tensors, Hardness]]:
    def with_floats(change: Callable[[Tensor], Tensor]) -> Tensors:
        return tuple(change(each) if _is_data(each) else each for each in first)

    for pad in pads:
        yield "padding" + f" by token {pad}" * (len(pads) > 1), _padded(first, pad), "padded"
    yield "constant, zero and tiny rows", with_floats(_plain_rows), "plain"
    if any(_is_data(each) and len(_rows(each)) < 3 for each in first):
        yield "zeros", with_floats(lambda each: each * 0), "plain"
        yield "tiny values", with_floats(lambda each: each * _TINY), "plain"
    large = with_floats(lambda each: each * _LARGE.get(each.dtype, _LARGE_OTHERWISE))
    yield _LARGE_VALUES, large, "extreme"
    yield _NAN, with_floats(lambda each: _sprinkled(each, [math.nan])), "extreme"
    yield _INFINITIES, with_floats(lambda each: _sprinkled(each, [math.inf, -math.inf])), "extreme"
    integers = [at for at, each in enumerate(first) if is_integer(each) and not _is_mask(each)]
    for at in integers[:_MOST_INTEGER_INPUTS]:
        limits = torch.iinfo(first[at].dtype)
        # The lowest integer is left out, since dividing it by -1 kills the process.
        ends = _sprinkled(first[at], [limits.max, limits.min + 1, limits.max // 2 + 1])
        which = f" in input {at + 1}" * (len(integers) > 1)
        yield _LIMITS + which, (*first[:at], ends, *first[at + 1 :]), "extreme"


def _padded(inputs: Tensors, pad: int) -> Tensors:
    """Tokens and masks with the end of each row padded, alike in inputs of one shape."""
    sequences = [each for each in inputs if each.numel() and (is_integer(each) or _is_mask(each))]
    # Beside a batch of sequences, a vector holds lengths or labels.
    least_rank = 2 if any(each.dim() > 1 for each in inputs) else 1
    chosen = {id(each) for each in sequences if each.dim() >= least_rank and not _is_causal(each)}
    return tuple(_with_tail(each, pad) if id(each) in chosen else each for each in inputs)


def _with_tail(tensor: Tensor, pad: int) -> Tensor:
    rows = _rows(tensor)
    count, length = rows.shape
    shares = torch.tensor([0.5, 0.25, 0.75, 1.0]).repeat(count)[:count, None]
    tail = torch.arange(length) >= (shares * length).clamp(min=1).long()
    if not _is_mask(tensor):
        return rows.masked_fill(tail, torch.tensor(pad).to(rows.dtype)).view_as(tensor)
    # A 1 may mean "keep" or "hide". The value that most rows start with is taken as "keep".
    kept = rows[:, 0].double().mode().values.item()
    others = rows[rows != kept]
    hidden = others[0].item() if len(others) else 1 - kept
    return torch.full_like(rows, kept).masked_fill(tail, hidden).view_as(tensor)


def _plain_rows(tensor: Tensor) -> Tensor:
    """In turn: one value throughout, zeros of both signs, tiny values, and the example's own."""
    rows = _rows(tensor).clone()
    rows[0::4] = rows[0::4].gather(1, rows[0::4].abs().argmax(1, keepdim=True))
    rows[1::4] *= 0
    rows[2::4] *= _TINY
    return rows.view_as(tensor)


def _sprinkled(tensor: Tensor, values: Sequence[float]) -> Tensor:
    """With the values at both ends, so that they reach a vector loop and its remainder loop."""
    flat = tensor.flatten().clone()
    for index, value in enumerate(values[: len(flat)]):
        flat[index] = value
        if len(flat) > 4 * len(values):
            flat[-1 - index] = value
    return flat.view_as(tensor)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def _is_mask(tensor: Tensor) -> bool:
    """Whether it has zeros and ones, or zeros and large negatives. Float zeros alone are data."""
    if not (is_integer(tensor) or tensor.dtype in (torch.bool, *_FLOATS)):
        return False
    marks = tensor[tensor != 0]
    if not tensor.is_floating_point():
        return bool((marks == 1).all())
    return len(marks) > 0 and bool((marks == 1).all() or (marks < -MASK_MAGNITUDE).all())


def _is_causal(mask: Tensor) -> bool:
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2] or (mask == mask.flatten()[0]).all():
        return False
    return torch.equal(mask, mask.triu()) or torch.equal(mask, mask.tril())


def _is_data(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS and tensor.numel() > 0 and not _is_mask(tensor)


def _same_bits(first: Tensors, second: Tensors) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a is b or torch.equal(_bytes(a), _bytes(b)) for a, b in pairs)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _odd_values(tensors: Tensors) -> set[str]:
    tests = {"NaN": torch.isnan, "infinity": torch.isinf}
    return {name for name, test in tests.items() if any(test(each).any() for each in tensors)}
