"""A model's symbolic dimensions: where they lie, and inputs at any size of them."""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tunemill.config.base import suggest
from tunemill.config.dynamic import DimensionSpec, samples_to_draw
from tunemill.errors import TunemillError
from tunemill.models import references
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.exported import Case
from tunemill.models.variations import redrawn
from tunemill.runtime.dimensions import Dimension, Sizes, describe_sizes, sample_sizes
from tunemill.runtime.structure import Signature
from tunemill.text import one_line

_LEAST_TRACED = 3
"""torch.export reasons as if no size were below 2, and takes a range of one size for a constant."""


def with_dimensions(
    signature: Signature, specs: Mapping[str, DimensionSpec], seed: int
) -> Signature:
    dimensions = []
    owners: dict[tuple[int, int], str] = {}
    for name, spec in specs.items():
        axes = _axes(signature, name, spec)
        for position, axis in axes:
            if (owner := owners.setdefault((position, axis), name)) != name:
                raise TunemillError(
                    f"axis {axis} of {signature.inputs[position].name} is both {owner} and {name}; "
                    "list it under one of them"
                )
        samples = spec.samples or _draw(spec, samples_to_draw(len(specs)), f"{seed} {name}")
        distinct = tuple(sorted(set(samples)))
        dimensions.append(
            Dimension(name=name, min=spec.min, max=spec.max, samples=distinct, axes=axes)
        )
    # A fresh one, as a copy would keep the cached properties.
    return Signature.model_validate(dict(signature) | {"dimensions": tuple(dimensions)})


def _axes(signature: Signature, name: str, spec: DimensionSpec) -> tuple[tuple[int, int], ...]:
    """A parameter's name stands for all its tensors; one of them is named as errors name it."""
    inputs = signature.inputs
    position_of = {info.name: position for position, info in enumerate(inputs)}
    tensors = {info.name: [info.name] for info in inputs} | {
        each.name: names
        for each in signature.parameters
        if (names := list(each.tree.tensor_names(each.name)))
    }
    found = []
    for parameter, axes in spec.axes.items():
        if parameter not in tensors:
            hint = suggest(parameter, tensors)
            raise TunemillError(f"dynamic.{name}: the model has no input {parameter!r}; {hint}")
        for position in map(position_of.__getitem__, tensors[parameter]):
            info = inputs[position]
            rank = len(info.shape)
            if not all(-rank <= axis < rank for axis in axes):
                raise TunemillError(
                    f"dynamic.{name}: the input {info.name} has {rank} axes, counted from 0; "
                    "correct `axes`"
                )
            found += [(position, axis % rank) for axis in axes]
    # An attention mask that callers may leave out is as large as the tokens, listed or not.
    for parameter_info in signature.parameters:
        if parameter_info.fill is not None and parameter_info.name not in spec.axes:
            position = position_of[parameter_info.name]
            alike = [at for at, _ in found if inputs[at].shape == inputs[position].shape]
            found += [(position, axis) for at, axis in found if at == min(alike, default=None)]
    return tuple(sorted(set(found)))


def _draw(spec: DimensionSpec, count: int, seed: str) -> list[int]:
    """One from each of `count` equal parts of the range, so that they are spread over it."""
    generator, width = random.Random(seed), spec.max - spec.min + 1
    return [spec.min + math.floor((i + generator.random()) * width / count) for i in range(count)]


def probe_sizes(dimensions: Sequence[Dimension]) -> list[Sizes]:
    """Where to check besides the samples: the ends, and the most padded size under each rung."""
    lowest = {dimension.name: dimension.samples[0] for dimension in dimensions}
    lines = {dimension.name: _probes(dimension) for dimension in dimensions}
    along = [lowest | {name: size} for name, sizes in lines.items() for size in sizes]
    across = [dict(zip(lines, sizes, strict=True)) for sizes in zip(*lines.values(), strict=False)]
    probes = {tuple(sizes.values()): sizes for sizes in [*along, *across]}
    return [sizes for sizes in probes.values() if sizes not in sample_sizes(dimensions)] or [lowest]


def _probes(dimension: Dimension) -> list[int]:
    starts = [dimension.min, *(rung + 1 for rung in dimension.rungs[:-1])]
    padded = {size + (size in dimension.samples and size < dimension.max) for size in starts}
    return sorted({dimension.min, *padded, dimension.max})


def resized(inputs: Tensors, signature: Signature, sizes: Sizes) -> Tensors:
    """Evenly spaced picks, which keep the form of a padded mask. Stretched data is drawn anew."""
    results = []
    for tensor, shape in zip(inputs, signature.input_shapes(sizes), strict=True):
        grows = any(new > old for new, old in zip(shape, tensor.shape, strict=True))
        for axis, size in enumerate(shape):
            picks = torch.linspace(0, tensor.shape[axis] - 1, size, dtype=torch.float64)
            tensor = tensor.index_select(axis, picks.round().long())
        results.append(redrawn(tensor) if grows and len(tensor.unique()) > 2 else tensor.clone())
    return tuple(results)


def collect(
    module: FlatModule, signature: Signature, examples: Sequence[Tensors]
) -> tuple[list[list[Case]], list[Case]]:
    """The cases at each sample, and one at each of the other sizes to check."""

    def inputs_at(sizes: Sizes, index: int) -> Tensors:
        return resized(examples[index % len(examples)], signature, sizes)

    def case_at(sizes: Sizes, index: int) -> Case:
        inputs = inputs_at(sizes, index)
        try:
            return Case(inputs, references.run(module, inputs))
        except Exception as error:  # the model's own code, which may raise anything
            raise TunemillError(
                f"the model fails at {describe_sizes(sizes)} ({one_line(repr(error), 200)}); narrow "
                "the range, or list under `axes` every input that has the dimension"
            ) from error

    samples = [
        references.collect(module, case_at(sizes, 0), functools.partial(inputs_at, sizes))
        for sizes in sample_sizes(signature.dimensions)
    ]
    probes = probe_sizes(signature.dimensions)
    return samples, [case_at(sizes, index) for index, sizes in enumerate(probes)]


def tracing_inputs(example: Tensors, signature: Signature) -> Tensors:
    """Away from the low end, where a derived size may be 1 and so pass for a constant."""
    middles = {each.name: (each.min + each.max) // 2 for each in signature.dimensions}
    return resized(example, signature, {n: max(size, _LEAST_TRACED) for n, size in middles.items()})


def export_program(module: FlatModule, inputs: Tensors, signature: Signature) -> ExportedProgram:
    """What the model's code assumes of the sizes becomes assertions, which import then checks."""
    axes: list[dict[int, Any]] = [{} for _ in signature.inputs]
    for index, dimension in enumerate(signature.dimensions):
        name = dimension.name if dimension.name.isidentifier() else f"dimension{index}"
        symbol = torch.export.Dim(name, min=dimension.min, max=max(dimension.max, _LEAST_TRACED))
        for position, axis in dimension.axes:
            axes[position][axis] = symbol
    with _SymbolicPooling():
        return torch.export.export(
            module,
            inputs,
            dynamic_shapes=(tuple(axes),),
            prefer_deferred_runtime_asserts_over_guards=True,
        )


class _SymbolicPooling(TorchFunctionMode):
    """PyTorch 2.14's `max_pool1d` turns every size into a constant. `max_pool2d` does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pools = func in (torch.max_pool1d, functional.max_pool1d)
        return (_max_pool1d if pools else func)(*args, **kwargs or {})


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    settings = ((1, kernel_size), (1, stride or kernel_size), (0, padding), (1, dilation))
    pairs = [(row, size if isinstance(size, int) else size[0]) for row, size in settings]
    values, indices = functional.max_pool2d_with_indices(input.unsqueeze(-2), *pairs, ceil_mode)
    return (values.squeeze(-2), indices.squeeze(-2)) if return_indices else values.squeeze(-2)
