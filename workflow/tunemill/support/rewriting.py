"""Small helpers for the passes of our TIR pipeline."""

from collections.abc import Callable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx
from tvm.ir import Range

STATIC = (tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED)
"""The loops that are gone by the time the code runs."""


def body_pass(rewrite: Callable[[tirx.Stmt], tirx.Stmt]) -> tvm.transform.Pass:
    def transform(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return function.with_body(rewrite(function.body))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name=rewrite.__name__)


def find(root: Any, kind: type) -> list[Any]:
    """Every node of a kind, outer ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append), order="pre")
    return found


def substitute(root: Any, values: Mapping[tirx.Var, int]) -> Any:
    return replace_variables(root, {var: tirx.const(n, var.ty.dtype) for var, n in values.items()})


def replace_variables(root: Any, new: Mapping[tirx.Var, Any]) -> Any:
    """A buffer is a variable too."""
    return tvm_ffi.structural_map(root, (tirx.Var, lambda var: new.get(var, var)))


def retyped(buffer: tirx.Buffer, dtype: str) -> tirx.Buffer:
    return tirx.decl_buffer(buffer.shape, dtype, buffer.name, scope=buffer.scope())


def on_the_stack(allocation: tirx.AllocBuffer) -> tirx.AllocBuffer:
    """Not from TVM's heap, where LLVM cannot turn it into registers."""
    marks = {**allocation.annotations, "disable_lower_builtin": tirx.const(True, "bool")}
    return tirx.AllocBuffer(allocation.buffer, marks)


def analyzer_for(body: tirx.Stmt) -> sym.Analyzer:
    """One that knows the range of every loop."""
    analyzer = sym.Analyzer()
    for loop in find(body, tirx.For):
        analyzer.bind(loop.loop_var, Range.from_min_extent(loop.min, loop.extent), True)
    return analyzer


def with_body(loop: tirx.For, body: tirx.Stmt, extent: tirx.Expr | None = None) -> tirx.For:
    extent = loop.extent if extent is None else extent
    return tirx.For(loop.loop_var, loop.min, extent, loop.kind, body, None, loop.annotations)
