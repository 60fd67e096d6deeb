"""Reading and writing by index tensors.

Kernels clamp every index, and the runtime raises afterwards where PyTorch would have.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from tvm import te, tirx

from tunemill.importer.builder import Unsupported
from tunemill.importer.converters.movement import concatenate, numbered
from tunemill.importer.converters.registry import AtenCall, aten, converts
from tunemill.importer.tensor import Scalar, Tensor


@converts(aten.embedding.default)
def embedding(
    call: AtenCall, table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    """The last three arguments concern only the gradient."""
    call.builder.require_indices(ids, table.shape[0])
    return table.take(ids, 0)


@converts(aten.index_select.default)
def index_select(call: AtenCall, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = x.reshape(*(x.shape or (1,)))
    call.builder.require_indices(indices, x.shape[dim])
    return x.take(indices.reshape(-1), x.axis(dim)).reshape(*call.shape)


@converts(aten.gather.default)
def gather(call: AtenCall, x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool) -> Tensor:
    x, indices = (side.reshape(*(side.shape or (1,))) for side in (x, indices))
    axis, size = x.axis(dim), x.shape[dim]
    call.builder.require_indices(indices, size)

    def definition(data: te.Tensor, where: te.Tensor) -> te.Tensor:
        def element(*index: Any) -> Any:
            position = tirx.max(tirx.min(where(*index), size - 1), 0)
            return data(*index[:axis], position, *index[axis + 1 :])

        return te.compute(where.shape, element, name="gather")

    gathered = call.builder.compute("gather", definition, x, indices.to(torch.int64))
    return gathered.reshape(*call.shape)


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: AtenCall, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """The indexed axes are merged into one, which a single `take` then reads."""
    given = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    if any(tensor.dtype in (torch.bool, torch.uint8) for tensor in given.values()):
        raise Unsupported("it indexes with a mask")
    axes = list(given)
    others = [axis for axis in range(x.ndim) if axis not in given]
    # Adjacent indexed axes stay where they are; scattered ones go to the front.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    arranged = x.permute(*others[:place], *axes, *others[place:])
    merged = arranged.reshape(*arranged.shape[:place], -1, *arranged.shape[place + len(axes) :])

    constant, variable = [], []
    for rank, (axis, tensor) in enumerate(given.items()):
        size, stride = x.shape[axis], math.prod(x.shape[later] for later in axes[rank + 1 :])
        call.builder.require_indices(tensor, size, from_end=True)
        tensor = tensor.to(torch.int64)
        if tensor.is_constant:
            constant.append(tensor.value % size * stride)
        else:
            from_start = (tensor < 0).where(tensor + size, tensor)
            variable.append(from_start if stride == 1 else from_start * stride)
    if constant:
        variable.append(call.builder.constant(functools.reduce(operator.add, constant)))
    return merged.take(functools.reduce(operator.add, variable), place)


@converts(aten.index_put.default)
def index_put(call: AtenCall, x: Tensor, indices: list[Tensor | None], values: Tensor) -> Tensor:
    given = [(axis, tensor) for axis, tensor in enumerate(indices) if tensor is not None]
    axis, mask = given[0]
    if len(given) == 1 and mask.dtype == torch.bool and values.numel == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim))
        return mask.where(call.operand(values.reshape()), x.widened())
    places = [None if tensor is None else _known(tensor) for tensor in indices]
    return _overwritten(x, values, lambda old, new: aten.index_put(old, places, new))


@converts(aten.scatter.src, aten.scatter.value)
def scatter(
    call: AtenCall, x: Tensor, dim: int, indices: Tensor, source: Tensor | Scalar
) -> Tensor:
    if not isinstance(source, Tensor):
        source = call.builder.tensor(source, x.dtype).expand(*indices.shape)
    places = _known(indices)
    return _overwritten(x, source, lambda old, new: old.scatter(dim, places, new))


def _known(indices: Tensor) -> torch.Tensor:
    if not indices.is_constant:
        raise Unsupported("where it writes depends on the input")
    return indices.value


def _overwritten(x: Tensor, source: Tensor, write: Callable[..., torch.Tensor]) -> Tensor:
    """Turns a write to known places into a `take` from the old and new elements, concatenated."""
    positions = write(numbered(x), numbered(source, start=x.numel))
    return concatenate([x.reshape(-1), source.to(x.dtype).reshape(-1)], 0).take(positions, 0)
