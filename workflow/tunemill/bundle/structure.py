"""A model's signature, which converts between its own calls and flat lists of tensors.

These are dataclasses, which records can hold, so that loading a bundle needs no pydantic.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from tunemill.bundle.dimensions import Dimension, Sizes
from tunemill.bundle.nesting import OUTPUT, Flattener, Tree, ValueBuilder, builder, flattener
from tunemill.errors import TunemillError
from tunemill.support.versioned import is_empty

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """In the first example."""
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Parameter:
    name: str
    tree: Tree
    by_keyword: bool
    """How the PyTorch model is given it. A bundle takes it either way."""
    optional: bool = False
    fill: int | None = None
    """What an optional tensor is full of when it is left out, as ones for an attention mask."""
    skipped: bool = field(default=False, metadata={"exclude_if": is_empty})
    """The example left it out. It only keeps the later ones at their positions in `forward`."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    parameters: tuple[Parameter, ...]
    returns: Tree
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    dimensions: tuple[Dimension, ...] = field(default=(), metadata={"exclude_if": is_empty})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        def infos(key: str) -> tuple[TensorInfo, ...]:
            return tuple(TensorInfo(**x | {"shape": tuple(x["shape"])}) for x in fields[key])

        parameters = (
            each | {"tree": Tree.from_json(each["tree"])} for each in fields["parameters"]
        )
        return cls(
            parameters=tuple(Parameter(**each) for each in parameters),
            returns=Tree.from_json(fields["returns"]),
            inputs=infos("inputs"),
            outputs=infos("outputs"),
            dimensions=tuple(map(Dimension.from_json, fields.get("dimensions", ()))),
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of `inputs`."""
        flatteners = self._flatteners
        if kwargs or len(args) != len(flatteners):
            args = self._in_order(args, kwargs)
        tensors: list[Any] = []
        left_out = {}
        for parameter, flatten, value in zip(self.parameters, flatteners, args, strict=True):
            if value is None and parameter.fill is not None:
                left_out[len(tensors)] = parameter.fill
                tensors.append(None)
            else:
                tensors += flatten(value)
        if left_out:
            given = [getattr(tensor, "shape", None) for tensor in tensors]
            names = [dimension.name for dimension in self.dimensions]
            shapes = self.input_shapes(self.sizes_of(given, unbounded=names) if names else {})
            for position, fill in left_out.items():
                tensors[position] = np.full(shapes[position], fill, self.inputs[position].dtype)
        return tensors

    def input_shapes(self, sizes: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        """With each dimension that `sizes` names in the place of the first example's size."""
        shapes = [list(info.shape) for info in self.inputs]
        for dimension in self.dimensions:
            for position, axis in dimension.axes if dimension.name in sizes else ():
                shapes[position][axis] = sizes[dimension.name]
        return list(map(tuple, shapes))

    def sizes_of(
        self, shapes: Sequence[Sequence[int] | None], unbounded: Collection[str | None] = ()
    ) -> Sizes:
        """The dimensions' sizes in a call. An input whose shape is None is ignored, and the
        dimensions in `unbounded` may exceed their `max`."""
        dimensions = {dimension.name: dimension for dimension in self.dimensions}
        patterns = self.input_shapes({name: name for name in dimensions})
        found: dict[str, tuple[int, str]] = {}
        for info, pattern, shape in zip(self.inputs, patterns, shapes, strict=True):
            if shape is None:
                continue
            pairs = list(zip(pattern, shape, strict=False))
            fault = f"the input {info.name} has shape {tuple(shape)}"
            if len(shape) != len(pattern) or any(a != b for a, b in pairs if a not in dimensions):
                wanted = ", ".join(map(str, pattern))
                raise TunemillError(f"{fault}, and the bundle takes ({wanted}); reshape it")
            for name, size in (pair for pair in pairs if pair[0] in dimensions):
                low, high = dimensions[name].min, dimensions[name].max
                if size < low or (size > high and name not in unbounded):
                    takes = f"{low} or more" if name in unbounded else f"{low} to {high}"
                    raise TunemillError(
                        f"{fault}, so {name} is {size}, and the bundle takes {takes}; "
                        "pad or cut it, or compile a bundle with a wider range"
                    )
                first, source = found.setdefault(name, (size, info.name))
                if size != first:
                    raise TunemillError(
                        f"{fault}, so {name} is {size}, but it is {first} in {source}; "
                        "make them agree"
                    )
        return {name: found[name][0] for name in dimensions if name in found}

    @cached_property
    def arguments(self) -> Callable[[Sequence[Any]], Arguments]:
        """Turns flat inputs into the `args` and `kwargs` of the PyTorch model."""
        positions = itertools.count()
        parts = [
            (each, builder(each.tree, positions)) for each in self.parameters if not each.skipped
        ]
        positional = [build for parameter, build in parts if not parameter.by_keyword]
        keyword = {parameter.name: build for parameter, build in parts if parameter.by_keyword}

        def arguments(tensors: Sequence[Any]) -> Arguments:
            args = tuple([build(tensors) for build in positional])
            return args, {name: build(tensors) for name, build in keyword.items()}

        return arguments

    @cached_property
    def result(self) -> ValueBuilder:
        """Turns flat outputs into what the PyTorch model returns."""
        return builder(self.returns, itertools.count())

    @cached_property
    def flatten_result(self) -> Flattener:
        """Turns what the PyTorch model returns into flat outputs."""
        return flattener(self.returns, OUTPUT)

    @cached_property
    def _flatteners(self) -> list[Flattener]:
        return [flattener(parameter.tree, parameter.name) for parameter in self.parameters]

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = [parameter.name for parameter in self.parameters]
        usage = f"the model takes ({', '.join(names)})"
        if len(args) > len(names):
            raise TunemillError(f"{len(args)} inputs were given; {usage}")
        given = dict(zip(names, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise TunemillError(f"the input {name} was given twice; {usage}")
            if name not in names:
                raise TunemillError(f"there is no input {name}; {usage}")
            given[name] = value
        for parameter in self.parameters:
            if parameter.name not in given and not parameter.optional:
                raise TunemillError(f"the input {parameter.name} is missing; {usage}")
        return [given.get(each.name, each.tree.constant) for each in self.parameters]
