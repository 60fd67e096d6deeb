"""From an entry to the PyTorch model: the same one in every process."""

import dataclasses
import random
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tunemill.errors import ModelError, TunemillError
from tunemill.models.calls import take_apart
from tunemill.models.checkpoint import load_checkpoint
from tunemill.models.downloads import network_faults
from tunemill.models.entry import RANDOM, ModelEntry
from tunemill.models.random_weights import randomize_weights
from tunemill.models.sources import SOURCES, SUITES
from tunemill.models.sources.base import Call, LoadedModel
from tunemill.support.text import one_line


def build(entry: ModelEntry, state: Path | None = None) -> LoadedModel:
    """`state` is what `save_state` wrote for an earlier build, whose weights this one takes."""
    seed_everything(entry.seed)
    with _using_source(entry):
        loaded = SOURCES[entry.source].load(entry)
    module = loaded.module
    if any(map(nn.parameter.is_lazy, module.parameters())):
        call = _example(loaded, entry.seed, 0, dtype=None)
        module(*call.args, **call.kwargs)
    if entry.checkpoint:
        load_checkpoint(module, entry.checkpoint, loaded.checkpoint)
    elif entry.weights == RANDOM and state is None:
        randomize_weights(module, _example(loaded, entry.seed, 0, dtype=None))
    dtype = getattr(torch, entry.dtype) if entry.dtype else None
    if dtype:
        module.to(dtype)
    module.requires_grad_(False)
    if state:
        saved = torch.load(state, weights_only=True, mmap=True)
        for name, tensor in _state(module).items():
            tensor.data = saved[name].clone()
    return dataclasses.replace(
        loaded, checkpoint=None, example=lambda index: _example(loaded, entry.seed, index, dtype)
    )


def pinned(entry: ModelEntry) -> ModelEntry:
    """With a hub model's revision resolved to a commit."""
    try:
        with _using_source(entry):
            return SOURCES[entry.source].pinned(entry)
    except (TunemillError, OSError) as error:
        raise ModelError("fail_load", one_line(str(error))) from error


def _using_source(entry: ModelEntry) -> AbstractContextManager[None]:
    """Only suites download, so a network error in a user's own code is that model's failure."""
    if entry.source not in SUITES:
        return nullcontext()
    SUITES[entry.source].check_installed()
    return network_faults(entry.ref)


def save_state(module: nn.Module, file: Path) -> None:
    torch.save({name: tensor.detach() for name, tensor in _state(module).items()}, file)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, this includes buffers that are not persistent."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _example(loaded: LoadedModel, seed: int, index: int, dtype: torch.dtype | None) -> Call:
    seed_everything(seed + 1 + index)
    tensors, rebuild = take_apart(loaded.example(index))
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    return rebuild([copy.to(dtype) if copy.is_floating_point() else copy for copy in copies])
