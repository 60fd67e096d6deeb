"""Finds the outputs that may rightly be the same for every input."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tunemill.models.calls import FlatModule
from tunemill.models.exported import Case

aten = torch.ops.aten

_READS_SHAPE_ONLY = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.zero_),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}
_FINDS_POSITIONS = {aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort}


def steady_outputs(module: FlatModule, cases: Sequence[Case]) -> tuple[int, ...]:
    """Among the outputs that are equal in all the cases: those that are not computed from the
    inputs' values, and the positions and counts, which are compared exactly and often repeat."""
    first = cases[0].outputs
    equal = [
        index
        for index, output in enumerate(first)
        if all(torch.equal(output, case.outputs[index]) for case in cases[1:])
    ]
    if not equal:
        return ()
    inputs = [tensor.clone() for tensor in cases[0].inputs]
    with _Sources(inputs) as sources, torch.jit.optimized_execution(False):
        outputs = module(*inputs)

    def is_steady(output: torch.Tensor) -> bool:
        source = sources.of(output)
        if source is None:
            return True
        if output.is_floating_point() or output.is_complex() or output.dtype == torch.bool:
            return False
        return source in _FINDS_POSITIONS or bool(output.any())

    return tuple(index for index in equal if is_steady(outputs[index]))


class _Sources(TorchDispatchMode):
    """Notes the operator that wrote each piece of memory, if the inputs' values reach it."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._writers = WeakKeyDictionary({each.untyped_storage(): "input" for each in inputs})

    def of(self, tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided:
            return "unknown"
        return self._writers.get(tensor.untyped_storage())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        kind = getattr(func, "overloadpacket", func)
        reads = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        if kind not in _READS_SHAPE_ONLY and any(self.of(read) is not None for read in reads):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                if self.of(tensor) is None:
                    self._writers[tensor.untyped_storage()] = kind
        return result
