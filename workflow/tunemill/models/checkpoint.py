"""Weights from a user's checkpoint file."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from tunemill.errors import TunemillError

WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
"""Where training scripts put the weights, beside the optimizer's state."""
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
"""What DistributedDataParallel and torch.compile put before every name."""


def read_checkpoint(file: Path, expected: Container[str] = ()) -> Mapping[str, Any]:
    """The state dict. A wrapper's prefix is removed, unless names with it are `expected`."""
    try:
        if file.suffix == ".safetensors":
            state = safetensors.torch.load_file(file)
        else:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError) as error:
        raise TunemillError(
            f"{file} is damaged, or holds more than tensors; "
            "save model.state_dict() with torch.save or safetensors"
        ) from error
    if not isinstance(state, Mapping):
        raise TunemillError(f"{file} holds no state dict; save model.state_dict()")
    return _unwrapped(state, expected)


def load_checkpoint(module: nn.Module, file: Path, state: Mapping[str, Any] | None = None) -> None:
    """Every weight must be there: a model that is partly random would pass every later check."""
    expected = module.state_dict(keep_vars=True)
    state = read_checkpoint(file, expected) if state is None else state
    if state.keys() >= expected.keys() and not hasattr(state, "_metadata"):
        # Some modules need the version numbers in `_metadata`, which safetensors does not keep.
        state = OrderedDict(state)
        vars(state)["_metadata"] = vars(expected).get("_metadata")
    # Modules rename the weights of their older versions here, so names are compared afterwards.
    try:
        result = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        first = str(error).strip().split("\n\t")[:2][-1].rstrip(". ")
        raise TunemillError(
            f"{file} does not fit the model ({first}); use a checkpoint of this model, built with "
            "the same arguments"
        ) from error
    # safetensors stores tied weights under only one of their names.
    given = {id(expected[name]) for name in expected.keys() - set(result.missing_keys)}
    faults = {
        "lacks": [name for name, tensor in expected.items() if id(tensor) not in given],
        "has the unknown": result.unexpected_keys,
    }
    for fault, names in faults.items():
        weights = [name for name in names if not str(name).endswith("num_batches_tracked")]
        if weights:
            others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
            raise TunemillError(
                f"{file} {fault} weight {weights[0]}{others}; use a checkpoint of this model"
            )


def with_classes_of(
    state: Mapping[str, Any], construct: Callable[..., nn.Module], classes: int
) -> nn.Module:
    """`construct()` has `classes` classes, and a fine-tuned checkpoint often has another number.

    A head has a fixed number of rows for each class, so its rows give the checkpoint's number.
    """
    module = construct()
    shapes = (
        (own.shape, state[name].shape)
        for name, own in module.state_dict().items()
        if torch.is_tensor(own) and torch.is_tensor(state.get(name))
    )
    others = [(own, given) for own, given in shapes if own and own != given]
    if not others or any(own[1:] != given[1:] or not given for own, given in others):
        return module
    counts = {classes * given[0] / own[0] for own, given in others}
    count = counts.pop()
    return construct(num_classes=int(count)) if not counts and count.is_integer() else module


def _unwrapped(state: Mapping[str, Any], expected: Container[str]) -> Mapping[str, Any]:
    for key in WRAPPER_KEYS:
        if isinstance(state.get(key), Mapping):
            return _unwrapped(state[key], expected)
    for prefix in WRAPPER_PREFIXES:
        if state and all(str(name).startswith(prefix) and name not in expected for name in state):
            stripped = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
            return _unwrapped(stripped, expected)
    return state
