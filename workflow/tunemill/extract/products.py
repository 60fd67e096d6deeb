"""The rule for matrix products."""

from dataclasses import replace

from tunemill.extract import terms
from tunemill.extract.graph import KernelGraph
from tunemill.extract.operators import OperatorCall, Rule, float32_only
from tunemill.extract.views import View, coalesce
from tunemill.kernels.product import Product


def stored_weight(graph: KernelGraph, right: View) -> View:
    """Copy a broadcast constant, because packing needs every element of the right side."""
    repeated = right.is_constant and any(stride == 0 for _, stride in right.modes)
    return graph.copy(right) if repeated else right


def add_product(
    graph: KernelGraph, left: View, right: View, *, interleaved: bool = False, diagonal: int = 1
) -> View:
    """`left[group][row][k]` times `right[group][k][column]`."""
    (groups, rows, _), columns = left.shape, right.shape[2]
    # Walk the reduction in the order in which the left side is stored.
    modes = left.axes[2]
    if len(modes) > 1 and (split := right.reshape([groups, *(size for size, _ in modes), columns])):
        order = sorted(range(len(modes)), key=lambda index: -modes[index][1])
        left = replace(left, axes=(*left.axes[:2], coalesce(modes[index] for index in order)))
        right = split.group([0], [index + 1 for index in order], [len(modes) + 1])
    interleaved = interleaved and groups > 1
    shape = (rows, groups, columns) if interleaved else (groups, rows, columns)
    operands = [left, stored_weight(graph, right)]
    return graph.add(
        Product, operands, terms.result(), shape, interleaved=interleaved, diagonal=diagonal
    )


def _matmul(call: OperatorCall) -> View | None:
    left, right = call.view(0), call.view(1)
    if min(len(left.shape), len(right.shape)) < 2:
        return None
    batch = call.shape[:-2]
    rank, axes = len(batch), range(len(batch))
    left, right = (view.broadcast(batch + view.shape[-2:]) for view in (left, right))
    if right.is_constant and not any(stride for axis in axes for _, stride in right.axes[axis]):
        left, right = left.group([], [*axes, rank], [rank + 1]), right.group([], [rank], [rank + 1])
    else:
        left, right = (view.group(axes, [rank], [rank + 1]) for view in (left, right))
    return View.whole(add_product(call.graph, left, right).buffer, call.shape)


RULES: dict[str, Rule] = {"matmul": float32_only(_matmul)}
