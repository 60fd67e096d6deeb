"""How tensors are nested in tuples, mappings and dataclasses, as data that needs no pickle.

PyTorch's pytrees do the same job, but reading one back needs torch and every class in it.
"""

import dataclasses
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from tunemill.errors import TunemillError

OUTPUT = "output"
"""What messages call a model's result."""

Kind = Literal[
    "tensor", "constant", "tuple", "list", "dict", "namedtuple", "dataclass", "model_output"
]
ValueBuilder = Callable[[Sequence[Any]], Any]
"""Makes the nested value from the list of all tensors."""
Flattener = Callable[[Any], list[Any]]
"""Lists the tensors of a nested value, and refuses a value that is nested in another way."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tree:
    kind: Kind
    keys: tuple[str | int, ...] = ()
    """Indices, mapping keys or field names: one for each child."""
    children: tuple["Tree", ...] = ()
    constant: bool | int | float | str | None = None
    class_name: str | None = None
    """As `module:name`."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Tree":
        children = tuple(map(cls.from_json, fields.get("children", ())))
        keys = tuple(fields.get("keys", ()))
        return dataclasses.replace(cls(**fields), keys=keys, children=children)

    def child_name(self, name: str, key: str | int) -> str:
        by_attribute = self.kind in ("namedtuple", "dataclass", "model_output")
        return f"{name}.{key}" if by_attribute else f"{name}[{key!r}]"

    def tensor_names(self, name: str) -> Iterator[str]:
        if self.kind == "tensor":
            yield name
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.tensor_names(self.child_name(name, key))


class ModelOutput(OrderedDict):
    """Reads like a Hugging Face output, in a process that has not imported transformers."""

    def __init__(self, **fields: Any) -> None:
        super().__init__((key, value) for key, value in fields.items() if value is not None)
        vars(self).update(fields)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def describe(value: Any, name: str) -> Tree:
    if is_tensor(value):
        return Tree(kind="tensor")
    if value is None or isinstance(value, bool | int | float | str):
        return Tree(kind="constant", constant=value)
    kind, members = _members(value, name)
    cls = type(value)
    node = Tree(kind=kind, keys=tuple(members), class_name=f"{cls.__module__}:{cls.__name__}")
    children = [describe(member, node.child_name(name, key)) for key, member in members.items()]
    return dataclasses.replace(node, children=tuple(children))


def _members(value: Any, name: str) -> tuple[Kind, dict[Any, Any]]:
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return ("model_output" if isinstance(value, Mapping) else "dataclass"), fields
    if isinstance(value, SimpleNamespace):
        return "dataclass", vars(value)
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return "dict", dict(value)
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):
        return "namedtuple", dict(zip(value.__match_args__, value, strict=True))
    if isinstance(value, tuple | list):
        return ("tuple" if isinstance(value, tuple) else "list"), dict(enumerate(value))
    raise TunemillError(
        f"{name} is a {type(value).__name__}; use tensors, numbers and text, "
        "alone or in tuples, lists, dicts and dataclasses"
    )


# Builders and flatteners are closures made once, so that a call pays for no lookups, and so that
# TorchDynamo can trace through them.


def builder(tree: Tree, positions: Iterator[int]) -> ValueBuilder:
    """`positions` yields each tensor's place in the list, in the tree's order."""
    if tree.kind == "tensor":
        position = next(positions)
        return lambda tensors: tensors[position]
    if tree.kind == "constant":
        constant = tree.constant
        return lambda tensors: constant
    construct = _constructor(tree)
    parts = [builder(child, positions) for child in tree.children]
    return lambda tensors: construct([part(tensors) for part in parts])


def _constructor(tree: Tree) -> Callable[[list[Any]], Any]:
    if tree.kind in ("tuple", "list"):
        return tuple if tree.kind == "tuple" else list
    keys: Any = tree.keys
    if tree.kind == "dict":
        mapping = OrderedDict if tree.class_name == "collections:OrderedDict" else dict
        return lambda values: mapping(zip(keys, values, strict=True))
    cls = _imported_class(tree) or _stand_in(tree)
    if tree.kind == "namedtuple":
        # The results of torch.max and its like have no `_make`; they take one sequence.
        return getattr(cls, "_make", cls)
    if tree.kind == "model_output":
        return lambda values: cls(**dict(zip(keys, values, strict=True)))

    def fill(values: list[Any]) -> Any:
        # The values have been through `__post_init__` already, so it must not run again.
        instance = cls.__new__(cls)
        for key, value in zip(keys, values, strict=True):
            object.__setattr__(instance, key, value)
        return instance

    return fill


def _imported_class(tree: Tree) -> Any:
    """The model's own class, if already imported. A name in a file must not cause an import."""
    module, _, name = str(tree.class_name).partition(":")
    cls: Any = getattr(sys.modules.get(module), name, None)
    if dataclasses.is_dataclass(cls):
        fields = tuple(field.name for field in dataclasses.fields(cls))
    else:
        fields = getattr(cls, "__match_args__", ())
    return cls if cls is SimpleNamespace or fields == tree.keys else None


def _stand_in(tree: Tree) -> Any:
    name = str(tree.class_name).partition(":")[2]
    fields = [str(key) for key in tree.keys]
    if tree.kind == "namedtuple":
        return namedtuple(name, fields, rename=True)
    if tree.kind == "dataclass":
        return dataclasses.make_dataclass(name, fields)
    return type(name, (ModelOutput,), {})


def flattener(tree: Tree, name: str) -> Flattener:
    kind, keys, constant = tree.kind, tree.keys, tree.constant
    named_children = zip(keys, tree.children, strict=True)
    parts = [flattener(child, tree.child_name(name, key)) for key, child in named_children]

    def flatten(value: Any) -> list[Any]:
        if kind == "tensor":
            if is_tensor(value):
                return [value]
            raise TunemillError(f"{name} must be a tensor or an array, not {type(value).__name__}")
        if kind == "constant":
            if not is_tensor(value) and value == constant:
                return []
            raise TunemillError(
                f"{name} must be {constant!r}, as it was when the model was exported; "
                "only tensors can change from call to call"
            )
        tensors = []
        for part, member in zip(parts, _expected_members(value, kind, keys, name), strict=True):
            tensors += part(member)
        return tensors

    return flatten


def _expected_members(value: Any, kind: Kind, keys: Any, name: str) -> Sequence[Any]:
    if kind == "dict":
        if not isinstance(value, Mapping) or set(value.keys()) != set(keys):
            raise TunemillError(f"{name} must be a mapping with the keys {list(keys)}")
        return [value[key] for key in keys]
    if kind in ("dataclass", "model_output"):
        if not all(hasattr(value, key) for key in keys):
            raise TunemillError(f"{name} must have the attributes {list(keys)}")
        return [getattr(value, key) for key in keys]
    if not isinstance(value, (tuple, list)) or len(value) != len(keys):
        raise TunemillError(f"{name} must be a tuple or a list of {len(keys)} items")
    return value
