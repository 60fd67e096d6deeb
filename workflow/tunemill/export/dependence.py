"""Finds the outputs that may rightly be the same for every input."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tunemill.accuracy import gate
from tunemill.accuracy.cases import Case
from tunemill.models.calls import FlatModule
from tunemill.models.variations import is_integer

aten = torch.ops.aten

_READS_SHAPE_ONLY = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.zero_),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}
_FINDS_POSITIONS = {aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort}
_TESTS_VALIDITY = {aten.isnan, aten.isinf, aten.isposinf, aten.isneginf, aten.all, aten.any}


@dataclass(frozen=True)
class _Origin:
    """How a tensor is computed from the inputs."""

    is_discrete: bool
    """Integers or booleans, even if they were then cast to floats."""
    operators: frozenset[Any] = frozenset()
    """For a discrete tensor, the operators between it and the floats that it comes from."""
    operands: frozenset[int] = frozenset()
    """Those floats, as indices into `_Origins.operands`."""


def steady_outputs(module: FlatModule, cases: Sequence[Case]) -> tuple[int, ...]:
    """The indices of the outputs that are equal in all the cases for a good reason: they ignore the
    inputs' values, or they are positions, counts or validity flags of values that do vary."""
    first = cases[0].outputs
    equal = [
        index
        for index, output in enumerate(first)
        if all(torch.equal(output, case.outputs[index]) for case in cases[1:])
    ]

    @functools.cache
    def origins(number: int) -> list[tuple[_Origin | None, list[torch.Tensor]]]:
        inputs = [tensor.clone() for tensor in cases[number].inputs]
        with _Origins(inputs) as found, torch.jit.optimized_execution(False):
            outputs = module(*inputs)
        return [
            (origin, [found.operands[at] for at in sorted(origin.operands)] if origin else [])
            for origin in map(found.of, outputs)
        ]

    def is_steady(index: int) -> bool:
        origin, operands = origins(0)[index]
        if origin is None:
            return True
        is_count = is_integer(first[index]) and bool(first[index].any())
        may_repeat = is_count or origin.operators & (_FINDS_POSITIONS | _TESTS_VALIDITY)
        if not (origin.is_discrete and may_repeat):
            return False
        others = (origins(number)[index][1] for number in range(1, len(cases)))
        return not operands or any(not gate.compare(each, operands).passed for each in others)

    return tuple(filter(is_steady, equal))


class _Origins(TorchDispatchMode):
    """Notes the origin of each piece of memory that the inputs' values reach."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.operands: list[torch.Tensor] = []
        self._origins = WeakKeyDictionary(
            {each.untyped_storage(): _Origin(_is_discrete(each)) for each in inputs}
        )

    def of(self, tensor: torch.Tensor) -> _Origin | None:
        if tensor.layout != torch.strided:
            return _Origin(_is_discrete(tensor))
        return self._origins.get(tensor.untyped_storage())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        kind = getattr(func, "overloadpacket", func)
        if kind in (aten.eq, aten.ne) and args[0] is args[1]:
            kind = aten.isnan  # `x != x` tests for NaN, and `isfinite` decomposes to it
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        reads = [(tensor, origin) for tensor in tensors if (origin := self.of(tensor))]
        if reads and kind not in _READS_SHAPE_ONLY and not getattr(func, "is_view", False):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if tensor.layout == torch.strided:
                    self._origins[tensor.untyped_storage()] = self._origin(kind, reads, tensor)
        return result

    def _origin(
        self, kind: Any, reads: Sequence[tuple[torch.Tensor, _Origin]], result: torch.Tensor
    ) -> _Origin:
        if not (_is_discrete(result) or (kind is aten._to_copy and reads[0][1].is_discrete)):
            return _Origin(is_discrete=False)
        operators, operands = {kind}, set[int]()
        for tensor, origin in reads:
            operators |= origin.operators
            operands |= origin.operands
            if not origin.is_discrete and tensor.layout == torch.strided and not tensor.is_nested:
                operands.add(len(self.operands))
                self.operands.append(tensor.detach().clone())
        return _Origin(True, frozenset(operators), frozenset(operands))


def _is_discrete(tensor: torch.Tensor) -> bool:
    return is_integer(tensor) or tensor.dtype == torch.bool
