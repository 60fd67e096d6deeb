"""What our implementations for processors share: tensor expressions, knobs and a schedule."""

from abc import abstractmethod
from typing import Any

from tvm import s_tir, te, tirx

from tunemill.arithmetic.formula import expand_with_lets
from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.backends.cpu import jobs
from tunemill.backends.cpu.build import OWN_KERNEL
from tunemill.backends.cpu.instructions import dot_instructions
from tunemill.backends.cpu.nest import Nest, schedule_blocks
from tunemill.backends.cpu.nonfinite import with_direct_kernel
from tunemill.backends.cpu.outputs import with_narrowed_output
from tunemill.backends.cpu.passes.words import DOT_FEATURE, ROUNDS
from tunemill.backends.implementation import Implementation
from tunemill.kernels.kernel import FusedKernel
from tunemill.targets.target import Cpu

Knobs = dict[str, tuple[Any, ...]]
"""The values that each schedule decision may take. The first is the default."""

Choice = dict[str, Any]


class CpuImplementation(Implementation):
    @property
    def cpu(self) -> Cpu:
        assert self.target.cpu is not None
        return self.target.cpu

    def is_mine(self) -> bool:
        return not self.target.is_gpu and super().is_mine()

    def tensors(self) -> list[te.Tensor]:
        """The inputs, then the output, which is named `out`. Or override `function` instead."""
        raise NotImplementedError

    def function(self) -> tirx.PrimFunc:
        kernel = self._fused
        function = self._function_of(self.tensors()).with_attr(OWN_KERNEL, kernel.FAMILY)
        for each in dot_instructions(self.cpu, self.precision):
            takes_left = kernel.operands[0].dtype in (each.activations, BFLOAT16)
            if takes_left and kernel.weight_limit <= each.weight_limit:
                function = function.with_attr(DOT_FEATURE, each.feature)
                break
        stores_bfloat16 = BFLOAT16 in (each.dtype for each in kernel.expressions)
        rounds = stores_bfloat16 or kernel.precision == "bfloat16"
        if rounds and dot_instructions(self.cpu, "bfloat16"):
            function = function.with_attr(ROUNDS, True)
        return function

    def knobs(self) -> Knobs:
        return {}

    def thread_knob(self, is_parallel: bool = True) -> Knobs:
        """For `knobs` to include. The `Nest` applies it to each parallel loop."""
        if not is_parallel or not jobs.splits_finely(self.cpu):
            return {}
        elements = max(self.kernel.flops, self.kernel.bytes) / 8
        return {"threads": jobs.thread_counts(elements, self.cpu)}

    @abstractmethod
    def schedule(self, nest: Nest, choice: Choice) -> None: ...

    def direct_tensors(self) -> list[te.Tensor] | None:
        """If `tensors` spreads an infinity or a NaN to other outputs: a way that does not."""
        return None

    def with_nonfinite_fallback(self, scheduled: tirx.PrimFunc) -> tirx.PrimFunc:
        """The scheduled kernel as a bundle holds it, which is right for infinities and NaN too."""
        if (tensors := self.direct_tensors()) is None:
            return scheduled
        nest = Nest(s_tir.Schedule(self._function_of(tensors)), self.cpu)
        schedule_blocks(nest)
        nest.finish()
        return with_direct_kernel(scheduled, nest.sch.mod["main"])

    @property
    def _fused(self) -> FusedKernel:
        assert isinstance(self.kernel, FusedKernel)
        return self.kernel

    def _function_of(self, tensors: list[te.Tensor]) -> tirx.PrimFunc:
        if narrowed := self._fused.narrowed:
            function = with_narrowed_output(tensors, narrowed)
        else:
            function = te.create_prim_func(tensors)
        return function.with_body(expand_with_lets(function.body))
