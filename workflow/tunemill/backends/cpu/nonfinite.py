"""A second, direct computation for the kernels whose fast method spreads an infinity or a NaN.

Winograd's transforms mix a whole tile, and merged groups multiply each other's channels by zeros.
In both cases every output channel is affected, so checking one lane of each vector is enough.

    the scheduled kernel, which sets `nonfinite` if a result is not finite
    if nonfinite: the direct kernel
"""

import numpy as np
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from tunemill.arithmetic.formula import Capture
from tunemill.support.rewriting import find, replace_variables, substitute

_EXPONENT = 0x7F800000

FILLER = np.float32(-0.0)
"""The weight between merged groups. The model's own zeros are stored without a sign."""


def unless_filler(weight: tirx.Expr, value: tirx.Expr) -> tirx.Expr:
    is_filler = tirx.EQ(tirx.reinterpret("int32", weight), int(FILLER.view(np.int32)))
    return Capture().hide(tirx.Select(is_filler, tirx.const(0, "float32"), value))


def with_direct_kernel(scheduled: tirx.PrimFunc, direct: tirx.PrimFunc) -> tirx.PrimFunc:
    """Both take the same arguments."""
    arguments = dict(zip(direct.params, scheduled.params, strict=True))
    again = replace_variables(direct.body, arguments)
    nonfinite = tirx.decl_buffer((1,), "int32", "nonfinite")

    def watch(lanes: tirx.For) -> tirx.Stmt:
        step = lanes.body
        if not isinstance(step, s_tir.SBlockRealize) or step.block.name_hint != "out":
            return lanes
        result = next(x for x in find(step.block.body, TensorLoad) if x.source not in own)
        places = dict(zip((v.var for v in step.block.iter_vars), step.iter_values, strict=True))
        result = replace_variables(result, places)
        exponent = tirx.reinterpret("int32", result) & _EXPONENT
        note = tirx.IfThenElse(tirx.EQ(exponent, _EXPONENT), _set(nonfinite, 1), None)
        first = substitute(tirx.IfThenElse(step.predicate, note, None), {lanes.loop_var: 0})
        return tirx.SeqStmt([first, lanes])

    own, root = set(scheduled.params), scheduled.body.block
    body = [
        _set(nonfinite, 0),
        tvm_ffi.structural_map(root.body, (tirx.For, watch)),
        tirx.IfThenElse(tirx.BufferLoad(nonfinite, [0]) > 0, _block("direct", again.block), None),
    ]
    return scheduled.with_body(_block("root", root, tirx.SeqStmt(body), nonfinite))


def _set(flag: tirx.Buffer, value: int) -> tirx.Stmt:
    return tirx.BufferStore(flag, tirx.const(value, "int32"), [0])


def _block(
    name: str, like: s_tir.SBlock, body: tirx.Stmt | None = None, *buffers: tirx.Buffer
) -> s_tir.SBlockRealize:
    body = like.body if body is None else body
    block = s_tir.SBlock([], [], [], name, body, alloc_buffers=[*like.alloc_buffers, *buffers])
    return s_tir.SBlockRealize([], True, block)
