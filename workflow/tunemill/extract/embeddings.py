"""Embeddings whose tables are stored in bfloat16 or int8, and widened as their rows are read."""

from dataclasses import replace

import tvm
from tvm import te, tirx

from tunemill.arithmetic.narrow import to_float32
from tunemill.extract.graph import Node
from tunemill.extract.views import View
from tunemill.kernels.generic import Generic
from tunemill.support.rewriting import find


def is_embedding(node: Node) -> bool:
    """Whether it takes whole rows of a float32 matrix that is constant."""
    if not isinstance(node.kernel, Generic) or node.kernel.name != "take":
        return False
    table = node.operands[0]
    if not table.is_constant or table.dtype != "float32" or len(table.shape) != 2:
        return False
    function = node.kernel.load()
    loads = find(function.body, tvm.ir.TensorLoad)
    load = next(each for each in loads if each.source.same_as(function.params[0]))
    return bool(find(load.indices[0], tvm.ir.TensorLoad))


def table_of(node: Node) -> View:
    return node.operands[0]


def with_narrow_table(node: Node, table: View, scales: View | None = None) -> Node:
    """`scales` has a number for each row."""
    indices = node.operands[1]
    views = [table, indices, scales] if scales else [table, indices]
    rows, ids, *factors = tensors = [te.placeholder(view.shape, view.dtype) for view in views]

    def read(*position: tirx.Expr) -> tirx.Expr:
        last = tirx.const(table.shape[0] - 1, indices.dtype)
        row = tirx.min(tirx.max(ids(*position[:-1]), tirx.const(0, indices.dtype)), last)
        value = to_float32(rows(row, position[-1]))
        return value * factors[0](row) if factors else value

    out = te.compute((*indices.shape, table.shape[1]), read, "out")
    function = te.create_prim_func([*tensors, out]).without_attr("global_symbol")
    narrow = Node.of(Generic, views, {}, name="embedding", source=tvm.ir.save_json(function))
    return replace(node, kernel=narrow.kernel, operands=narrow.operands)
