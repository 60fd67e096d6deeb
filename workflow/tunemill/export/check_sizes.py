"""The sizes at which a dynamic model is checked, and its inputs and reference outputs at each."""

import functools
import math
from collections.abc import Sequence

import torch

from tunemill.accuracy.cases import Case
from tunemill.bundle.dimensions import (
    MAX_EXACT_SIZES,
    PIECE_GROWTH,
    Dimension,
    Sizes,
    combinations,
    describe_sizes,
    sample_sizes,
)
from tunemill.bundle.structure import Signature
from tunemill.errors import TunemillError
from tunemill.export import references
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.variations import redrawn
from tunemill.support.text import one_line


def sizes_to_check(dimensions: Sequence[Dimension]) -> list[Sizes]:
    """The sizes to check besides the samples.

    Import has not chosen the programs yet. So each dimension is varied on its own, enough to reach
    any program that it could get, and the smaller combinations of the dimensions are added.
    """
    lowest = {dimension.name: dimension.samples[0] for dimension in dimensions}
    along = [lowest | {each.name: size} for each in dimensions for size in _boundary_sizes(each)]
    largest = max(math.prod(sizes.values()) for sizes in along)
    coarse = combinations({each.name: _program_sizes(each) for each in dimensions})
    across = [sizes for sizes in coarse if math.prod(sizes.values()) <= largest]
    corner = {each.name: min(each.max, each.min + 2) for each in dimensions}
    ends = [corner | {each.name: each.max} for each in dimensions]
    distinct = {tuple(sizes.values()): sizes for sizes in [*along, *across, *ends]}.values()
    return [sizes for sizes in distinct if sizes not in sample_sizes(dimensions)] or [lowest]


def _boundary_sizes(dimension: Dimension) -> list[int]:
    """Every size of a narrow range, else the smallest and the largest size in each bucket."""
    if dimension.max - dimension.min < MAX_EXACT_SIZES:
        return list(range(dimension.min, dimension.max + 1))
    starts = [dimension.min, *(bucket + 1 for bucket in dimension.buckets[:-1])]
    ends = [max(size - (size in dimension.samples), dimension.min) for size in dimension.buckets]
    return sorted({*starts, *ends, dimension.max})


def _program_sizes(dimension: Dimension) -> list[int]:
    """The sizes of its likely programs: pieces if it lies on axis 0, else buckets."""
    if not dimension.is_leading:
        return dimension.buckets
    sizes = [dimension.min]
    while sizes[-1] < dimension.max:
        sizes.append(min(sizes[-1] * PIECE_GROWTH, dimension.max))
    return sizes


def resized(examples: Sequence[Tensors], signature: Signature, sizes: Sizes) -> Tensors:
    """The first example at other sizes, by evenly spaced picks, so a mask keeps its padded tail.
    A batch of one is filled from the other examples. Data that had to grow is drawn anew."""
    results = []
    for alike, shape in zip(
        zip(*examples, strict=True), signature.input_shapes(sizes), strict=True
    ):
        tensor = alike[0]
        grows = any(new > old for new, old in zip(shape, tensor.shape, strict=True))
        if tensor.ndim and len(tensor) == 1 < shape[0]:
            tensor = torch.cat(alike)[: shape[0]]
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
        first = index % len(examples)
        return resized([*examples[first:], *examples[:first]], signature, sizes)

    def case_at(sizes: Sizes, index: int) -> Case:
        inputs = inputs_at(sizes, index)
        try:
            return Case(inputs, references.run(module, inputs))
        except Exception as error:  # the model's own code, which may raise anything
            raise TunemillError(
                f"the model fails at {describe_sizes(sizes)} ({one_line(repr(error), 200)}); "
                "narrow the range, or list under `axes` every input that has the dimension"
            ) from error

    samples = [
        references.collect(module, case_at(sizes, 0), functools.partial(inputs_at, sizes))
        for sizes in sample_sizes(signature.dimensions)
    ]
    check_sizes = sizes_to_check(signature.dimensions)
    return samples, [case_at(sizes, index) for index, sizes in enumerate(check_sizes)]
