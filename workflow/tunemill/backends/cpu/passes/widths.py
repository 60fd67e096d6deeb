"""Cut a vector of 24 lanes into one of 16 and one of 8.

LLVM 22 keeps a vector that spans several registers in them only if their number is a power of two.
It takes any other apart into scalars to carry it into a loop, and puts it together in every step.
"""

import tvm_ffi
from tvm import tirx

from tunemill.backends.cpu.nest import power_of_two_below
from tunemill.support.rewriting import replace_variables

_NARROWEST = 4


def cut_odd_vectors(body: tirx.Stmt) -> tirx.Stmt:
    def visit(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(loop.extent, tirx.IntImm):
            return loop
        lanes, start, parts = int(loop.extent), 0, []
        if lanes % _NARROWEST or lanes == power_of_two_below(lanes):
            return loop
        while start < lanes:
            width, lane = power_of_two_below(lanes - start), tirx.Var("lane", loop.loop_var.ty)
            part = replace_variables(loop.body, {loop.loop_var: lane + start})
            parts.append(tirx.For(lane, loop.min, width, loop.kind, part))
            start += width
        return tirx.SeqStmt(parts)

    return tvm_ffi.structural_map(body, (tirx.For, visit))
