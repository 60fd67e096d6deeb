"""Calls to a PyTorch model: reading users' example inputs, and taking calls apart."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tunemill.bundle.nesting import OUTPUT, builder, describe, flattener
from tunemill.bundle.structure import Parameter, Signature, TensorInfo
from tunemill.errors import TunemillError
from tunemill.models.sources.base import Call

Tensors = tuple[torch.Tensor, ...]


class FlatModule(nn.Module):
    """A model behind a call that takes tensors by position and returns a tuple of them."""

    def __init__(self, model: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.arguments = signature.arguments
        self.flatten_result = signature.flatten_result

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        args, kwargs = self.arguments(inputs)
        return tuple(self.flatten_result(self.model(*args, **kwargs)))

    def train(self, mode: bool = True) -> "FlatModule":
        """Does nothing: exporters call this, and a saved program's module would raise."""
        return self


def as_call(module: nn.Module, inputs: Any) -> Call:
    """Read a tuple of arguments, a dict of keywords, a pair of those, or a single argument."""
    readings = []
    if isinstance(inputs, tuple | list):
        if len(inputs) == 2 and isinstance(inputs[0], tuple) and _are_keywords(inputs[1]):
            readings.append(Call(inputs[0], dict(inputs[1])))
        readings.append(Call(tuple(inputs)))
    elif _are_keywords(inputs):
        readings.append(Call(kwargs=dict(inputs)))
    readings.append(Call((inputs,)))
    signature = inspect.signature(module.forward)
    # If none fits, the first is used, and Python's own error then tells the user what is wrong.
    return next((call for call in readings if _fits(signature, call)), readings[0])


def _are_keywords(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _fits(signature: inspect.Signature, call: Call) -> bool:
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def take_apart(call: Call) -> tuple[list[torch.Tensor], Callable[[Sequence[Any]], Call]]:
    """The call's tensors, and a function that makes the same call with others."""
    tree = describe((call.args, call.kwargs), "the example inputs")
    tensors = flattener(tree, "the example inputs")((call.args, call.kwargs))
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise TunemillError("an example input is a NumPy array; make it a torch tensor")
    build = builder(tree, itertools.count())
    return tensors, lambda others: Call(*build(others))


def with_batch_size(draw: Callable[[], Call], batch_size: int | None) -> Call:
    """Stack examples along axis 0, in every input whose axis 0 is as long as the first input's."""
    call = draw()
    if batch_size is None:
        return call
    tensors, rebuild = take_apart(call)
    rows = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
    if not rows:
        raise TunemillError("no example input has a batch axis; remove `batch_size`")
    more = [take_apart(draw())[0] for _ in range(math.ceil(batch_size / rows) - 1)]
    stacked = [
        torch.cat(parts)[:batch_size] if parts[0].shape[:1] == (rows,) else parts[0]
        for parts in zip(tensors, *more, strict=True)
    ]
    return rebuild(stacked)


def signature_of(module: nn.Module, call: Call, result: Any, fills: Mapping[str, int]) -> Signature:
    parameters = []
    inputs: list[TensorInfo] = []
    declared = inspect.signature(module.forward).parameters
    positional = [name for name, each in declared.items() if each.kind < each.VAR_POSITIONAL]
    # The arguments in `forward`'s order. Those that it takes as `*args` are numbered.
    numbered = (f"input{index}" for index in itertools.count(len(positional)))
    given = dict(zip(itertools.chain(positional, numbered), call.args, strict=False))
    given |= {name: call.kwargs[name] for name in declared if name in call.kwargs} | call.kwargs
    # A positional parameter that the example skips is kept if the example gives a later one.
    while positional and positional[-1] not in given:
        positional.pop()
    for name in dict.fromkeys([*positional, *given]):
        if name not in given:
            parameters.append(_skipped(declared[name]))
            continue
        value = given[name]
        tree = describe(value, name)
        is_default = (
            tree.kind == "constant" and name in declared and value == declared[name].default
        )
        parameter = Parameter(
            name=name,
            tree=tree,
            by_keyword=name in call.kwargs,
            optional=is_default or name in fills,
            fill=fills.get(name),
        )
        parameters.append(parameter)
        inputs += map(_info, tree.tensor_names(name), flattener(tree, name)(value))
    returns = describe(result, OUTPUT)
    outputs = tuple(map(_info, returns.tensor_names(OUTPUT), flattener(returns, OUTPUT)(result)))
    if not outputs:
        raise TunemillError("the model returns no tensor, so there is nothing to compile or check")
    return Signature(
        parameters=tuple(parameters), returns=returns, inputs=tuple(inputs), outputs=outputs
    )


def _skipped(declared: inspect.Parameter) -> Parameter:
    is_plain = isinstance(declared.default, bool | int | float | str)
    tree = describe(declared.default if is_plain else None, declared.name)
    return Parameter(name=declared.name, tree=tree, by_keyword=True, optional=True, skipped=True)


def _info(name: str, tensor: Any) -> TensorInfo:
    if not isinstance(tensor, torch.Tensor):
        raise TunemillError(f"{name} is a {type(tensor).__name__}; make it a torch tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorInfo(name=name, shape=tuple(tensor.shape), dtype=dtype)
