"""Turns live objects into the files that a config can name."""

import functools
import itertools
import pickle
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from tunemill.accuracy.numbers import as_array
from tunemill.errors import TunemillError
from tunemill.export import pickling
from tunemill.models.data import MAX_EXAMPLES
from tunemill.support.records import checksum
from tunemill.support.text import one_line

_FUNCTION = '''\
"""Written by tunemill.optimize. The pickle's SHA-256 is {checksum}."""

from pathlib import Path

from tunemill.models.sources.pickled import unpickle

FUNCTION = unpickle(Path(__file__).with_suffix(".pt"))


def {name}(*args):
    return FUNCTION(*args)
'''


def save(value: Any, file: Path, what: str) -> None:
    """Equal values give equal files, so that a second call finds its stages done."""
    module = types.SimpleNamespace(Pickler=_SteadyPickler, __name__=__name__)
    try:
        with pickling.users_code_by_value(), file.open("wb") as stream:
            torch.save(value, stream, pickle_module=module)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TunemillError(
            f"{what} cannot be pickled for the workflow's jobs: {one_line(str(error), 200)}; "
            "remove that object from it, or give the model to a config, as path:FILE,class:NAME"
        ) from error


def save_function(function: Callable[..., Any], folder: Path, name: str) -> Path:
    """A Python file that defines it under `name`."""
    save(function, folder / f"{name}.pt", f"`{name}`")
    file = folder / f"{name}.py"
    file.write_text(_FUNCTION.format(name=name, checksum=checksum(folder / f"{name}.pt")))
    return file


def first_items(data: Any) -> Any:
    """A list of calls' inputs or of texts. None, a path and arrays by name stay as they are."""
    if data is None or isinstance(data, str | Path | Mapping):
        return data
    items = data() if callable(data) else data
    if isinstance(array := items, np.ndarray | torch.Tensor):
        items = (array[at : at + 1] for at in range(len(array)))
    if not isinstance(items, Iterable):
        raise TunemillError(
            f"`data` is a {type(items).__name__}; give a path, texts, arrays by name, or the "
            "inputs of one call after another"
        )
    return list(map(_copied, itertools.islice(items, MAX_EXAMPLES)))


def save_data(data: Mapping[str, Any] | list[Any], folder: Path) -> Path:
    if isinstance(data, Mapping):
        np.savez(folder / "data.npz", **{name: _array(each, name) for name, each in data.items()})
        return folder / "data.npz"
    if not are_texts(data):
        return save_function(functools.partial(iter, data), folder, "data")
    lines = (" ".join(text.splitlines()) for text in data)
    (folder / "data.txt").write_text("\n".join(lines), encoding="utf-8", errors="replace")
    return folder / "data.txt"


def are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, str) for x in value)


def _array(value: Any, name: str) -> Any:
    if not isinstance(value, np.ndarray | torch.Tensor):
        raise TunemillError(f"data[{name!r}] is a {type(value).__name__}; give a tensor")
    array = as_array(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array  # npz lacks it


def _copied(item: Any) -> Any:
    """The pickle of a view would hold all of its base's memory."""
    item = dict(item) if isinstance(item, Mapping) else item
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), item)


class _SteadyPickler(pickling.Pickler):
    """Leaves out what differs between two processes that run the same code."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            # cloudpickle 3 gives a class a random id, as the last but one argument of its maker.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        if isinstance(value, nn.Module) and reduced is NotImplemented:
            reduced = value.__reduce_ex__(2)
        if isinstance(value, nn.Module) and len(reduced) > 2 and isinstance(reduced[2], dict):
            state = {name: _in_order(each) for name, each in reduced[2].items()}
            return *reduced[:2], state, *reduced[3:]
        return reduced


def _in_order(value: Any) -> Any:
    """A set of names, as modules hold them, iterates in an order that depends on the process."""
    is_names = type(value) is set and all(isinstance(each, str) for each in value)
    return _SortedSet(sorted(value)) if is_names else value


class _SortedSet(list[str]):
    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)
