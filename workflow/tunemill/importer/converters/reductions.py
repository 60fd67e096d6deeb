"""Reductions and running totals."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tvm import relax, te, tirx

from tunemill.importer.builder import Unsupported
from tunemill.importer.converters.registry import AtenCall, aten, converts
from tunemill.importer.legalize import extreme_reducer
from tunemill.importer.tensor import Scalar, Tensor

Dims = Sequence[int] | int | None

_LONGEST_PLAIN_SUM = 32768
"""Longer sums go in two stages: one accumulator would lose digits that PyTorch keeps."""
_LONGEST_RUNNING_TOTAL = 4096
"""Each element of a running total is a reduction of its own, so the work is quadratic."""


def reduced_axes(x: Any, dims: Dims) -> list[int]:
    """A reduction that names no axis is over all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _kept_shape(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _reduce(op: Any, x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """For `sum`, `mean` and `prod`, each of which may be taken in stages."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        return x
    if count <= _LONGEST_PLAIN_SUM:
        return x.apply(op, list(axes), keepdims=keepdims)
    inner = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    blocks = x.permute(*others, *axes).reshape(-1, count // inner, inner)
    return blocks.apply(op, [2]).apply(op, [1]).reshape(*_kept_shape(x, axes))


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes are kept, with size one."""
    return _reduce(relax.op.mean, x, axes)


def center(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean that a norm subtracts, which must be exact on equal numbers. Kernels get that by
    summing float32 in float64. For float64, a second pass adds the rounding error back."""
    rough = average(x, axes)
    if x.dtype != torch.float64:
        return rough
    rest = average(x - rough, axes)
    return rest.isnan().where(rough, rough + rest)


def extreme(x: Tensor, axes: Sequence[int], largest: bool) -> Tensor:
    """The axes are kept. Relax's own `max` and `min` drop NaN and never reach infinity."""
    if all(x.shape[axis] == 1 for axis in axes):
        return x
    if not x.dtype.is_floating_point:
        return x.apply(relax.op.max if largest else relax.op.min, list(axes), keepdims=True)

    def definition(data: te.Tensor) -> te.Tensor:
        over = {axis: te.reduce_axis((0, data.shape[axis]), f"k{axis}") for axis in axes}

        def element(*index: Any) -> Any:
            value = data(*(over.get(axis, position) for axis, position in enumerate(index)))
            return extreme_reducer(largest)(value, axis=list(over.values()))

        shape = [tirx.IntImm("int64", size) for size in _kept_shape(x, axes)]
        return te.compute(shape, element, name="extreme")

    return x.builder.compute("amax" if largest else "amin", definition, x)


def _position_of(best: Tensor, x: Tensor, axis: int) -> Tensor:
    """The first place along the axis that holds `best`."""
    size = x.shape[axis]
    places = torch.arange(size).reshape(size, *[1] * (x.ndim - axis - 1))
    found = (x.equals(best) | x.isnan()).where(x.builder.constant(places), size)
    return extreme(found, [axis], largest=False)


@converts(
    *(aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default),
    *(aten.prod.dim_int, aten.prod.default),
)
def sum_mean_or_product(
    call: AtenCall, x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    op, axes = getattr(relax.op, call.name), reduced_axes(x, dims)
    if call.name == "sum" and call.dtype == torch.bool:
        return any_(call, x, axes)
    return _reduce(op, call.operand(x), axes, keepdim).reshape(*call.shape)


@converts(aten.any.default, aten.any.dim, aten.any.dims)
def any_(call: AtenCall, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dims == [] else reduced_axes(x, dims)
    return extreme(x.to(torch.bool).widened(), axes, largest=True).reshape(*call.shape)


@converts(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extreme_value(call: AtenCall, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    largest = call.node.target in (aten.amax.default, aten.max.default)
    return extreme(x.widened(), reduced_axes(x, dims), largest).reshape(*call.shape)


@converts(aten.max.dim, aten.min.dim)
def extreme_and_position(call: AtenCall, x: Tensor, dim: int, keepdim: bool) -> list[Tensor | None]:
    x = x.widened().reshape(*(x.shape or (1,)))
    best = extreme(x, [x.axis(dim)], largest=call.node.target is aten.max.dim)
    position = _position_of(best, x, x.axis(dim)).reshape(*call.shape) if call.wants(1) else None
    return [best.reshape(*call.shape), position]


@converts(aten.argmax.default, aten.argmin.default)
def extreme_position(call: AtenCall, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = x.widened() if dim is not None and x.ndim else x.widened().reshape(-1)
    axis = x.axis(dim or 0)
    best = extreme(x, [axis], largest=call.node.target is aten.argmax.default)
    return _position_of(best, x, axis).reshape(*call.shape)


@converts(
    aten.var.correction, aten.var_mean.correction, aten.std.correction, aten.std_mean.correction
)
def variance(
    call: AtenCall, x: Tensor, dims: Dims, *, correction: Scalar | None, keepdim: bool
) -> Tensor | list[Tensor]:
    x, axes = x.widened(), reduced_axes(x, dims)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    if freedom <= 0:
        raise Unsupported("it has no degrees of freedom")
    middle = center(x, axes)
    deviation = x - middle
    # PyTorch squares in float64. Our kernels do too, but a sum in two stages needs the cast.
    deviation = deviation.to(torch.float64) if count > _LONGEST_PLAIN_SUM else deviation
    spread = (_reduce(relax.op.sum, deviation * deviation, axes) / freedom).reshape(*call.shape)
    spread = spread.apply(relax.op.sqrt) if call.name.startswith("std") else spread
    return [spread, middle.reshape(*call.shape)] if call.name.endswith("mean") else spread


@converts(aten.cumsum.default, aten.cumprod.default)
def running_total(call: AtenCall, x: Tensor, dim: int, *, dtype: Any) -> Tensor:
    x, axis = call.operand(x), x.axis(dim)
    if x.ndim == 0:
        return x
    if x.shape[axis] > _LONGEST_RUNNING_TOTAL or call.dtype == torch.bool:
        raise Unsupported(f"it runs over more than {_LONGEST_RUNNING_TOTAL} elements, or in bool")
    adds = call.node.target is aten.cumsum.default

    def definition(data: te.Tensor) -> te.Tensor:
        neutral = tirx.const(0 if adds else 1, data.dtype)
        reducer = te.comm_reducer(lambda a, b: a + b if adds else a * b, lambda _: neutral)
        earlier = te.reduce_axis((0, data.shape[axis]), "k")

        def element(*index: Any) -> Any:
            value = data(*index[:axis], earlier, *index[axis + 1 :])
            return reducer(tirx.Select(earlier.var <= index[axis], value, neutral), axis=earlier)

        return te.compute(data.shape, element, name="running_total")

    return call.builder.compute("cumsum" if adds else "cumprod", definition, x)
