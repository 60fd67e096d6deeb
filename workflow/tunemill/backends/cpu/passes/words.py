"""Replace the spelled-out dot product of two words, and rounding to bfloat16, by instructions.

    sum[lanes] += left.0 * right[lanes].0 + ... + left.3 * right[lanes].3     becomes one vpdpbusd

They are recognized before any other pass has changed them, and written once their lanes are known.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from tunemill.arithmetic.formula import DOT, ROUND, Expr, dtype_of, lanes_of, operator_of
from tunemill.arithmetic.narrow import BFLOAT16, argument_of_to_bfloat16
from tunemill.backends.cpu.instructions import DOT_INSTRUCTIONS, dot_function, rounding_function
from tunemill.support.rewriting import find

DOT_FEATURE, ROUNDS = "tunemill.dot", "tunemill.rounds"
"""A function's attributes: a key of `DOT_INSTRUCTIONS`, and whether one instruction rounds."""


def recognize_instructions() -> tvm.transform.Pass:
    def rounding(cast: tirx.Cast) -> Expr:
        value = argument_of_to_bfloat16(cast)
        return cast if value is None else ir.Call(ROUND, [value], ret_ty=BFLOAT16)

    def transform(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        body = function.body
        if DOT_FEATURE in function.attrs:
            body = tvm_ffi.structural_map(body, (tirx.BufferStore, _with_dot))
        if ROUNDS in function.attrs:
            body = tvm_ffi.structural_map(body, (tirx.Cast, rounding))
        return function.with_body(body)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="recognize_instructions")


def _with_dot(store: tirx.BufferStore) -> tirx.Stmt:
    update = store.value
    if not isinstance(update, tirx.Add) or not isinstance(update.a, ir.TensorLoad):
        return store
    words = {load.source: load for load in find(update.b, ir.TensorLoad)}
    is_dot = len(words) == 2 and all(dtype_of(word) == "int32" for word in words.values())
    # The computation that stands in for infinities and NaN leaves out some of the terms.
    if not is_dot or not update.a.source.same_as(store.buffer) or find(update.b, tirx.Select):
        return store
    total = ir.Call(DOT, [update.a, *words.values()], ret_ty=dtype_of(update))
    return tirx.BufferStore(store.buffer, total, store.indices)


def emit_instructions() -> tvm.transform.Pass:
    def transform(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        definitions: dict[str, str] = {}

        def visit(call: ir.Call) -> Expr:
            if operator_of(call) not in (DOT, ROUND):
                return call
            lanes = lanes_of(call)
            if operator_of(call) == ROUND:
                name = f"tunemill_round_{lanes}"
                definitions.setdefault(name, rounding_function(name, lanes))
            else:
                instruction = DOT_INSTRUCTIONS[str(function.attrs[DOT_FEATURE])]
                name = f"tunemill_{instruction.feature}_{lanes}"
                if name not in definitions:
                    definitions[name] = dot_function(name, instruction, lanes)
            return tirx.call_pure_extern(dtype_of(call), name, *call.args)

        if DOT_FEATURE not in function.attrs and ROUNDS not in function.attrs:
            return function
        body = tvm_ffi.structural_map(function.body, (ir.Call, visit))
        if definitions:
            text = ir.StringImm("\n".join(definitions.values()))
            body = tirx.AttrStmt(0, "pragma_import_llvm", text, body)
        return function.with_body(body)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="emit_instructions")
