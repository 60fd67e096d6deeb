"""The function of a kernel that takes whole rows of a table, in whatever form that is stored."""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from tunemill.kernels.access import Access

TableReader = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]
"""Gives the number that is stored for a row and a column, in the type of the output."""


def embedding_function(
    operands: Sequence[Access], table: te.Tensor, read: TableReader
) -> tirx.PrimFunc:
    """The operands are the table and the indices. An int8 table also has a factor for each row,
    and perhaps then one for each column."""
    rows, columns = operands[0].shape
    ids, *factors = (te.placeholder(each.shape, each.dtype) for each in operands[1:])
    indices = operands[1]

    def element(*position: tirx.Expr) -> tirx.Expr:
        first, last = (tirx.const(row, indices.dtype) for row in (0, rows - 1))
        row, column = tirx.min(tirx.max(ids(*position[:-1]), first), last), position[-1]
        value = read(row, column)
        for factor, at in zip(factors, (row, column), strict=False):
            value = value * factor(at)
        return value

    out = te.compute((*indices.shape, columns), element, "out")
    return te.create_prim_func([table, ids, *factors, out]).without_attr("global_symbol")
