"""Embeddings whose tables are stored in bfloat16 or int8, and widened as their rows are read."""

from dataclasses import replace

import tvm
from tvm import te

from tunemill.arithmetic.narrow import to_float32
from tunemill.extract.graph import Node
from tunemill.extract.views import View
from tunemill.kernels.embedding import embedding_function
from tunemill.kernels.generic import Generic
from tunemill.kernels.kernel import Kernel
from tunemill.support.rewriting import find


def is_embedding(node: Node) -> bool:
    """Whether it takes whole rows of a float32 matrix that is constant."""
    return takes_rows(node.kernel) and table_of(node).dtype == "float32"


def takes_rows(kernel: Kernel) -> bool:
    """Whether it is an embedding, with a table of any type."""
    if not isinstance(kernel, Generic) or kernel.name not in ("take", "embedding"):
        return False
    table = kernel.operands[0]
    if not table.constant or len(table.shape) != 2:
        return False
    if kernel.name == "embedding":
        return True
    function = kernel.load()
    loads = find(function.body, tvm.ir.TensorLoad)
    load = next(each for each in loads if each.source.same_as(function.params[0]))
    return bool(find(load.indices[0], tvm.ir.TensorLoad))


def table_of(node: Node) -> View:
    return node.operands[0]


def with_narrow_table(node: Node, table: View, *factors: View) -> Node:
    """The first of `factors` has a number for each row, and the second for each column."""
    views = [table, node.operands[1], *factors]
    stored = te.placeholder(table.shape, table.dtype)
    function = embedding_function(
        [view.access() for view in views], stored, lambda *at: to_float32(stored(*at))
    )
    narrow = Node.of(Generic, views, {}, name="embedding", source=tvm.ir.save_json(function))
    return replace(node, kernel=narrow.kernel, operands=narrow.operands)
