"""Weights from a user's checkpoint file."""

import pickle
from collections.abc import Mapping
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


def load_checkpoint(module: nn.Module, file: Path) -> None:
    """Every weight must be there: a model that is partly random would pass every later check."""
    expected = module.state_dict(keep_vars=True)
    state = _unwrapped(_read(file), expected)
    if not isinstance(state, Mapping):
        raise TunemillError(f"{file} holds no state dict; save model.state_dict()")
    # safetensors stores tied weights under only one of their names.
    given = {id(expected[name]) for name in state if name in expected}
    faults = {
        "lacks": [name for name, tensor in expected.items() if id(tensor) not in given],
        "has the unknown": [name for name in state if name not in expected],
    }
    for fault, names in faults.items():
        weights = [name for name in names if not str(name).endswith("num_batches_tracked")]
        if weights:
            others = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
            raise TunemillError(
                f"{file} {fault} weight {weights[0]}{others}; use a checkpoint of this model"
            )
    module.load_state_dict(state, strict=False)


def _read(file: Path) -> Any:
    try:
        if file.suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError) as error:
        raise TunemillError(
            f"{file} is damaged, or holds more than tensors; "
            "save model.state_dict() with torch.save or safetensors"
        ) from error


def _unwrapped(state: Any, expected: Mapping[str, Any]) -> Any:
    if not isinstance(state, Mapping):
        return state
    for key in WRAPPER_KEYS:
        if isinstance(state.get(key), Mapping):
            return _unwrapped(state[key], expected)
    for prefix in WRAPPER_PREFIXES:
        if state and all(str(name).startswith(prefix) and name not in expected for name in state):
            stripped = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
            return _unwrapped(stripped, expected)
    return state
