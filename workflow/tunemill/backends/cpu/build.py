"""From a scheduled kernel to machine code: TVM's CPU passes, with ours among them."""

from math import prod

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir.pipeline import finalize_device_passes, finalize_host_passes

from tunemill.arithmetic.passes import STOCK_PIPELINE, emit_arithmetic, hide_arithmetic
from tunemill.backends.cpu.passes.addressing import divide_once_per_tile
from tunemill.backends.cpu.passes.branches import branch_once_per_vector
from tunemill.backends.cpu.passes.prefetch import insert_prefetches, prefetch_next_tiles
from tunemill.backends.cpu.passes.tails import end_loops_early, separate_tails, shorten_vectors
from tunemill.backends.cpu.passes.threads import limit_threads
from tunemill.backends.cpu.passes.transposes import transpose_in_registers
from tunemill.backends.cpu.passes.widths import cut_odd_vectors
from tunemill.backends.cpu.passes.words import emit_instructions, recognize_instructions
from tunemill.support.rewriting import body_pass, find, on_the_stack
from tunemill.targets.nvcc import compiling_for
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

OWN_KERNEL = "tunemill.kernel"
"""The attribute of a function that goes through our TIR pipeline rather than TVM's."""

_PIPELINE = "tunemill"
_STACK_ELEMENTS = 16_384


def keep_tiles_on_the_stack(body: tirx.Stmt) -> tirx.Stmt:
    """TVM would allocate any buffer over 1 KB on its heap."""

    def visit(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        shape = allocation.buffer.shape
        if not all(isinstance(size, tirx.IntImm) for size in shape):
            return allocation
        return allocation if prod(map(int, shape)) > _STACK_ELEMENTS else on_the_stack(allocation)

    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, visit))


def fill_bfloat16_serially(body: tirx.Stmt) -> tirx.Stmt:
    """TVM 0.27 cannot store a bfloat16 that it has broadcast to a vector. LLVM can."""

    def visit(loop: tirx.For) -> tirx.For:
        if loop.kind == tirx.ForKind.VECTORIZED:
            values = (store.value for store in find(loop, tirx.BufferStore))
            halves = (value for value in values if str(value.ty.dtype) == "bfloat16")
            if any(loop.loop_var not in set(find(value, tirx.Var)) for value in halves):
                return tirx.For(
                    loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body
                )
        return loop

    return tvm_ffi.structural_map(body, (tirx.For, visit))


def lowering_passes() -> list[tvm.transform.Pass]:
    """Unlike TVM's pipeline, this unrolls before it vectorizes, so the tails' guards fold away."""
    return [
        recognize_instructions(),
        hide_arithmetic(approximates=True),
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.BF16ComputeLegalize(),
        body_pass(end_loops_early),
        body_pass(separate_tails),
        tirx.transform.ConvertSSA(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        body_pass(divide_once_per_tile),
        body_pass(insert_prefetches),
        body_pass(prefetch_next_tiles),
        body_pass(transpose_in_registers),
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        body_pass(shorten_vectors),
        body_pass(branch_once_per_vector),
        body_pass(fill_bfloat16_serially),
        body_pass(cut_odd_vectors),
        tirx.transform.VectorizeLoop(),
        body_pass(keep_tiles_on_the_stack),
        body_pass(limit_threads),
        emit_arithmetic(),
        emit_instructions(),
    ]


def _pipeline() -> tuple[tvm.transform.Pass, object, object]:
    packaging = [
        tirx.transform.AnnotateEntryFunc(),
        tirx.transform.SplitHostDevice(),
        tirx.transform.MakePackedAPI(),
        tirx.transform.BF16StorageLegalize(),
    ]
    passes = tvm.transform.Sequential([*lowering_passes(), *packaging])
    return passes, finalize_host_passes, finalize_device_passes


tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def pipeline_for(module: tvm.IRModule) -> str:
    """Stock kernels keep TVM's pipeline, because they are there to show what TVM alone does."""
    ours = any(OWN_KERNEL in function.attrs for function in module.functions.values())
    return _PIPELINE if ours else STOCK_PIPELINE


def build_kernel(module: tvm.IRModule, target: Target) -> tvm.runtime.Module:
    with compiling_for(target.tvm):
        return tirx.build(module, target=tvm_target(target), pipeline=pipeline_for(module))
