"""A kernel's second output: its result again, in a narrower type, stored by the same loop."""

from math import prod

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from tunemill.kernels.expression import Expression
from tunemill.support.rewriting import find, replace_variables


def with_narrowed_output(tensors: list[te.Tensor], narrowed: Expression) -> tirx.PrimFunc:
    """The block `out` makes both stores, so every schedule of the plain kernel fits this one."""
    *inputs, out = tensors
    shape, operands = [int(size) for size in out.shape], narrowed.placeholders("narrowing")

    def compute(*position: tirx.Expr) -> tirx.Expr:
        flat = sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(position))
        return narrowed.evaluate(operands, (flat,), out(*position))

    function = te.create_prim_func([*inputs, *operands, out, te.compute(shape, compute, "narrow")])
    root = function.body.block
    *stages, last = root.body.seq
    first, second = (find(stage, s_tir.SBlock)[0] for stage in (stages[-1], last))
    same = {b.var: a.var for a, b in zip(first.iter_vars, second.iter_vars, strict=True)}
    wide = first.body

    def recomputed(load: ir.TensorLoad) -> tirx.Expr:
        """A block that read its own output could not be scheduled. LLVM computes it once."""
        return wide.value if load.source.same_as(wide.buffer) else load

    store = tvm_ffi.structural_map(second.body, (ir.TensorLoad, recomputed))
    reads = [region for region in second.reads if not region.source.same_as(wide.buffer)]
    both = s_tir.SBlock(
        first.iter_vars,
        [*first.reads, *(replace_variables(region, same) for region in reads)],
        [*first.writes, *(replace_variables(region, same) for region in second.writes)],
        first.name_hint,
        tirx.SeqStmt([wide, replace_variables(store, same)]),
    )
    stages[-1] = tvm_ffi.structural_map(stages[-1], (s_tir.SBlock, lambda _: both))
    body = tirx.SeqStmt(stages) if len(stages) > 1 else stages[0]
    block = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root.alloc_buffers)
    return function.with_body(s_tir.SBlockRealize([], True, block))
