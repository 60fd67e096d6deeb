"""Decide a branch once for a whole vector, where all its lanes go the same way.

TVM 0.27 makes scalar code of a loop in which a branch depends on the lane, as the choice between
the parts of a concatenation does, even if every part starts at a whole vector.
"""

import tvm_ffi
from tvm import ir, tirx

from tunemill.arithmetic.formula import is_branch
from tunemill.support.rewriting import analyzer_for, find, substitute


def branch_once_per_vector(body: tirx.Stmt) -> tirx.Stmt:
    analyzer = analyzer_for(body)

    def visit(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED:
            return loop
        lane, lanes = loop.loop_var, int(loop.extent)

        def at_first_lane(test: tirx.LT | tirx.LE) -> tirx.Expr:
            if find(test, ir.TensorLoad) or lane not in set(find(test, tirx.Var)):
                return test
            # The test is about where this difference passes from negative to zero.
            is_upper = lane in set(find(test.a, tirx.Var))
            difference = test.a - test.b if is_upper else test.b - test.a
            difference -= int(is_upper == isinstance(test, tirx.LE))
            start = substitute(difference, {lane: 0})
            steps = analyzer.modular_set(start)
            aligned = steps.coeff % lanes == steps.base % lanes == 0
            if aligned and analyzer.can_prove_equal(difference - start, lane):
                return substitute(test, {lane: 0})
            return test

        def decided(call: ir.Call) -> tirx.Expr:
            if not is_branch(call):
                return call
            condition = tvm_ffi.structural_map(call.args[0], ((tirx.LT, tirx.LE), at_first_lane))
            return ir.Call(call.op, [condition, *list(call.args)[1:]], ret_ty=call.ty)

        return tvm_ffi.structural_map(loop, (ir.Call, decided))

    return tvm_ffi.structural_map(body, (tirx.For, visit))
