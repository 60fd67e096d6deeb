"""TVM's own lowering, for `space: stock` and for GPUs."""

from collections import Counter
from collections.abc import Iterator

import tvm
from tvm import relax
from tvm.ir import TensorLoad

from tunemill.frontend.legalize import legalize
from tunemill.rewriting import find

_OPAQUE = 8
"""TVM's pattern for an operator that is never fused."""
_LARGEST_INLINED = 1000
"""Loads in one expression, once TVM's rules have inlined each operator at each of its uses."""


def stock_lowering(module: tvm.IRModule) -> tvm.IRModule:
    """Import has already folded what depends on weights alone."""
    module = relax.transform.AnnotateTIROpPattern()(legalize(module))
    while True:
        fused = relax.transform.FuseOps()(module)
        if not (names := set(_too_large(fused))):
            return relax.transform.FuseTIR()(fused)
        for name in names:
            module[name] = module[name].with_attr("op_pattern", _OPAQUE)


def _too_large(fused: tvm.IRModule) -> Iterator[str]:
    """The operators at which a fused chain that reuses its values has grown exponentially."""
    for group in fused.functions.values():
        if not isinstance(group, relax.Function) or "Primitive" not in group.attrs:
            continue
        sizes: dict[relax.Var, int] = {}
        for binding in (binding for block in group.body.blocks for binding in block.bindings):
            call = binding.value
            if not isinstance(call, relax.Call) or call.op.name != "relax.call_tir":
                continue
            function = fused[call.args[0]]
            reads = Counter(load.source for load in find(function.body, TensorLoad))
            operands = zip(function.params, call.args[1].fields, strict=False)
            size = sum(reads[buffer] * sizes.get(value, 1) for buffer, value in operands)
            if size > _LARGEST_INLINED:
                yield call.args[0].name_hint
            else:
                sizes[binding.var] = size
