"""A copy of everything that a model's call can change, to compare with and to go back to."""

import collections
import contextlib
import functools
import io
import operator
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_MISSING = object()
_PICKLED_CODE = "<dynamic-code>"
"""The file that cloudpickle 3.1.3 gives to code that it carries, as from a notebook."""


@dataclass(frozen=True)
class Leaf:
    """A number, a text or an array."""

    attribute: str
    """Its name in messages. For an item of a list or dict, that of the container."""
    value: Any
    """For an array, a copy as a tensor."""
    write: Callable[[Any], None] | None


@dataclass(frozen=True)
class Container:
    items: list[Any]
    """For a dict, its values."""
    write: Callable[[list[Any]], None]


class Snapshot:
    """Covers the attributes of the model and of the objects in it. In the user's own code it also
    covers class attributes, globals, closures and default arguments."""

    def __init__(self, model: nn.Module, like: "Snapshot | None" = None) -> None:
        """Weights that are as in `like` are not copied again."""
        self.leaves: dict[str, Leaf] = {}
        self.containers: dict[str, Container] = {}
        self.iterators: dict[str, Leaf] = {}
        """Their position can be neither read nor restored."""
        self.literals: list[Any] = []
        """The constants in the user's own functions."""
        self.versions: dict[str, tuple[int, int]] = {}
        """Differs once a tensor is replaced or written to, even with the same values."""
        self._like = like.leaves if like else {}
        self._undo: list[Callable[[], None]] = []
        self._pending: collections.deque[tuple[str, Any, Any]] = collections.deque()
        self._pending.append(("self", model, None))
        seen: dict[int, Any] = {}
        while self._pending:
            path, value, write = self._pending.popleft()
            if isinstance(value, _PLAIN):
                self.leaves[path] = Leaf(attribute_of(path), value, write)
            elif isinstance(value, torch.Tensor | np.ndarray):
                self._add_array(path, value)
            elif id(value) not in seen:
                seen[id(value)] = value
                self._look_into(path, value, write)
        self._like = {}

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def differences(self, other: "Snapshot") -> list[str]:
        """The paths of the leaves that only one has, or that are not the same in both."""
        ours, theirs = self.leaves, other.leaves
        return [
            path
            for path in ours | theirs
            if not (path in ours and path in theirs and same(ours[path].value, theirs[path].value))
        ]

    def _add_array(self, path: str, array: Any) -> None:
        if isinstance(array, np.ndarray):
            is_numeric = array.dtype.kind in "biuf" and array.dtype.isnative
            if not (is_numeric and array.flags.writeable and min(array.strides, default=0) >= 0):
                return
            array = torch.from_numpy(array)
        elif not array.is_inference():
            self.versions[path] = id(array), array._version
        is_dense = array.layout == torch.strided and not (array.is_quantized or array.is_nested)
        if type(array) not in (torch.Tensor, nn.Parameter) or not is_dense or array.is_meta:
            return
        known = self._like[path].value if path in self._like else None
        copy = known if same(known, array) else array.detach().clone()
        self.leaves[path] = Leaf(attribute_of(path), copy, functools.partial(_overwrite, array))
        self._undo.append(functools.partial(_overwrite, array, copy))

    def _look_into(self, path: str, value: Any, write: Callable[[Any], None] | None) -> None:
        prefix = f"{path}."
        if isinstance(value, dict | list | collections.deque | set):
            items = list(value.values() if isinstance(value, dict) else value)
            self.containers[path] = Container(items, functools.partial(_refill, value))
        elif type(value) is tuple and write:
            self.containers[path] = Container(list(value), lambda items: write(tuple(items)))
        if isinstance(value, dict):
            self._add_mapping(value, lambda key: f"{path}[{key!r}]")
        elif isinstance(value, list | tuple | collections.deque | set):
            self._add_sequence(path, value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._pending.append((path, value.__func__, None))
            self._pending.append((path, getattr(value, "__self__", None), None))
        elif isinstance(value, type | types.ModuleType):
            self._add_namespace(value)
        elif isinstance(value, torch.jit.ScriptModule):
            self._add_script_module(prefix, value)
        elif _holds_model_data(value):
            self._add_attributes(prefix, value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators[path] = Leaf(attribute_of(path), value, write)

    def _add_attributes(self, prefix: str, owner: Any) -> None:
        attributes = getattr(owner, "__dict__", {})
        registries = _REGISTRIES if isinstance(owner, nn.Module) else ()
        for name in registries:
            self._add_mapping(attributes[name], lambda key: prefix + key)
        if isinstance(attributes, dict):
            self._add_mapping(attributes, lambda key: f"{prefix}{key}", skip=registries)
        for cls in type(owner).__mro__:
            self._pending.append(("", cls, None))
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(owner, name):
                    write = functools.partial(slot.__set__, owner)
                    self._add_variable(prefix + name, slot.__get__(owner), write)

    def _add_script_module(self, prefix: str, module: torch.jit.ScriptModule) -> None:
        """Its attributes are held by TorchScript, and not in `__dict__`."""
        for name, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes"]:
            if isinstance(value, (*_PLAIN, torch.Tensor, list, dict)):
                self._add_variable(prefix + name, value, functools.partial(module._c.setattr, name))
        self._pending += [(prefix + name, child, None) for name, child in module.named_children()]

    def _add_mapping(self, mapping: dict, name: Callable[[Any], str], skip: Any = ()) -> None:
        saved = dict(mapping)

        def undo() -> None:
            for key in mapping.keys() - saved.keys():
                del mapping[key]
            for key, value in saved.items():
                if mapping.get(key, _MISSING) is not value:
                    mapping[key] = value

        self._undo.append(undo)
        self._pending += [
            (name(key), value, functools.partial(mapping.__setitem__, key))
            for key, value in saved.items()
            if key not in skip
        ]

    def _add_sequence(self, path: str, items: Any) -> None:
        saved = list(items)
        for index, item in enumerate(saved):
            is_fixed = isinstance(items, tuple | set)
            write = None if is_fixed else functools.partial(items.__setitem__, index)
            self._pending.append((f"{path}[{index}]", item, write))

        def undo() -> None:
            if len(items) != len(saved) or any(map(operator.is_not, items, saved)):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(saved)

        if not isinstance(items, tuple):
            self._undo.append(undo)

    def _add_variable(self, path: str, value: Any, write: Callable[[Any], None]) -> None:
        self._undo.append(functools.partial(write, value))
        self._pending.append((path, value, write))

    def _add_namespace(self, owner: type | types.ModuleType) -> None:
        if not any(map(is_users_file, _files_of(owner))):
            return
        for key, value in vars(owner).items():
            if callable(value) or not key.startswith("__"):
                write = functools.partial(_rebind, owner, key)
                self._add_variable(f"{owner.__name__}.{key}", value, write)

    def _add_function(self, function: types.FunctionType) -> None:
        code, names = function.__code__, function.__globals__
        self._add_mapping(vars(function), lambda key: f"{function.__name__}.{key}")
        if not is_users_file(code.co_filename):
            return
        self.literals += code.co_consts
        for name in dict.fromkeys(_names_in(code)):
            if name in names:
                write = functools.partial(names.__setitem__, name)
                self._add_variable(f"the global {name}", names[name], write)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                write = functools.partial(setattr, cell, "cell_contents")
                self._add_variable(f"{name} in {function.__qualname__}", cell.cell_contents, write)
        defaults = function.__defaults__, function.__kwdefaults__
        self._pending.append((f"a default argument of {function.__qualname__}", defaults, None))


def attribute_of(path: str) -> str:
    return path.partition("[")[0]


def same(first: Any, second: Any) -> bool:
    """NaN is the same as NaN."""
    if first is second:
        return True
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second) and repr(first) == repr(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or not unequal(first, second).any()


def unequal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        tensor.data = value.clone()
    elif not same(tensor, value):
        tensor.data.copy_(value)


def _refill(container: Any, items: list[Any]) -> None:
    """A dict or a set keeps what it has, and gets new integer keys up to the same length."""
    if isinstance(container, dict):
        for key in range(len(container), len(items)):
            container.setdefault(key, items[key])
    elif isinstance(container, set):
        container.update(range(len(container), len(items)))
    else:
        container.clear()
        container.extend(items)


def _rebind(owner: Any, name: str, value: Any) -> None:
    """Some classes, such as enumerations, refuse an assignment even of the same value."""
    if vars(owner).get(name, _MISSING) is not value:
        setattr(owner, name, value)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _holds_model_data(value: Any) -> bool:
    """Whether to look inside it. Python's and PyTorch's own objects lead to too many others."""
    package = type(value).__module__.partition(".")[0]
    is_machinery = package == "torch" or package in sys.stdlib_module_names
    return isinstance(value, nn.Module | types.SimpleNamespace) or not is_machinery


def _files_of(owner: type | types.ModuleType) -> list[str | None]:
    """A class that was pickled from a notebook or a script has its file only in its methods."""
    if isinstance(owner, type) and owner.__module__ == "__main__":
        methods = (each for each in vars(owner).values() if isinstance(each, types.FunctionType))
        return [each.__code__.co_filename for each in methods]
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    return [getattr(module, "__file__", None)]


@functools.cache
def is_users_file(file: str | None) -> bool:
    """Whether the code is neither installed nor ours."""
    path = Path(file or "")
    libraries = Path(collections.__file__).parents[1], Path(__file__).parents[1]
    return file == _PICKLED_CODE or (
        path.is_absolute()
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(map(path.is_relative_to, libraries))
    )
