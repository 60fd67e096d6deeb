"""Means in TVM's own kernels, summed in float64 as our `rows` family sums them."""

import tvm_ffi
from tvm import ir, tirx

from tunemill.arithmetic.formula import Expr, dtype_of
from tunemill.support.rewriting import find, replace_variables, retyped


def with_wide_means(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes the mean of equal numbers exact. The loops are unchanged, so records still apply."""
    wide = {total: retyped(total, "float64") for total in _totals(function)}
    if not wide:
        return function

    def load(total: ir.TensorLoad) -> Expr:
        return tirx.BufferLoad(wide[total.source], total.indices)

    def store(old: tirx.BufferStore) -> tirx.Stmt:
        if old.buffer not in wide:
            return old
        if isinstance(old.value, tirx.Add):
            value = tirx.Add(load(old.value.a), tirx.Cast("float64", old.value.b))
        else:
            value = tirx.const(0, "float64")
        return tirx.BufferStore(wide[old.buffer], value, old.indices)

    def divide(old: tirx.Div) -> Expr:
        if not isinstance(old.a, ir.TensorLoad) or old.a.source not in wide:
            return old
        return tirx.Cast("float32", tirx.Div(load(old.a), tirx.const(old.b.value, "float64")))

    body = tvm_ffi.structural_map(function.body, [(tirx.BufferStore, store), (tirx.Div, divide)])
    return function.with_body(replace_variables(body, wide))


def _totals(function: tirx.PrimFunc) -> set[tirx.Buffer]:
    """The function's own sums, other than of products, that are only divided by a number."""
    updates = [
        store.value.a
        for store in find(function.body, tirx.BufferStore)
        if isinstance(store.value, tirx.Add) and not isinstance(store.value.b, tirx.Mul)
        if isinstance(store.value.a, ir.TensorLoad) and store.value.a.source.same_as(store.buffer)
    ]
    divided = [x.a for x in find(function.body, tirx.Div) if isinstance(x.b, tirx.FloatImm)]
    known = {*updates, *divided}
    others = {load.source for load in find(function.body, ir.TensorLoad) if load not in known}
    sums = {load.source for load in updates if dtype_of(load) == "float32"}
    return sums - others - set(function.params)
