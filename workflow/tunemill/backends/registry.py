"""Every implementation, and the choice among them for a kernel and a target."""

from itertools import chain

from tunemill.backends.cpu.attention import Bfloat16Attention, CpuAttention
from tunemill.backends.cpu.chained import CpuChained
from tunemill.backends.cpu.convolution import DirectConvolution
from tunemill.backends.cpu.expansion import CpuExpansion
from tunemill.backends.cpu.gather import CpuGather
from tunemill.backends.cpu.generic import CpuGeneric
from tunemill.backends.cpu.grouped import RotatedGroups
from tunemill.backends.cpu.indexed import CpuIndexed
from tunemill.backends.cpu.nest import unique
from tunemill.backends.cpu.pointwise import CpuPointwise
from tunemill.backends.cpu.product import CpuProduct
from tunemill.backends.cpu.recurrence import CpuRecurrence
from tunemill.backends.cpu.rows import CpuRows
from tunemill.backends.cpu.strassen import StrassenProduct
from tunemill.backends.cpu.window import CpuWindow
from tunemill.backends.cpu.winograd import WinogradConvolution
from tunemill.backends.cpu.winograd_strided import PhasedWinograd, StridedWinograd
from tunemill.backends.implementation import Implementation
from tunemill.backends.stock import StockOnCpu, StockOnGpu
from tunemill.errors import ModelError
from tunemill.kernels.kernel import Kernel
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Target

IMPLEMENTATIONS: list[type[Implementation]] = [
    CpuProduct,
    StrassenProduct,
    DirectConvolution,
    WinogradConvolution,
    StridedWinograd,
    PhasedWinograd,
    RotatedGroups,
    CpuWindow,
    CpuExpansion,
    CpuChained,
    CpuAttention,
    Bfloat16Attention,
    CpuRows,
    CpuPointwise,
    CpuGather,
    CpuRecurrence,
    CpuIndexed,
    CpuGeneric,
    StockOnCpu,
    StockOnGpu,
]
"""For each method, the first one that calls a kernel its own is taken."""

FAMILIES = {each.KERNEL.FAMILY: each.KERNEL for each in IMPLEMENTATIONS}

_MOST_VARIANTS = 6


def implementation_for(kernel: Kernel, target: Target, variant: Variant) -> Implementation:
    for each in IMPLEMENTATIONS:
        if variant.method == each.METHOD and (found := each(kernel, target, variant)).is_mine():
            return found
    missing = f"{variant.method} {kernel.precision} implementation of {kernel.title}"
    raise ModelError("fail_build", f"there is no {missing} for target {target.name}")


def variants_of(kernel: Kernel, target: Target) -> tuple[str, ...]:
    """The names of a kernel's variants, the most promising first."""
    direct = implementation_for(kernel, target, Variant()).variants()
    methods: dict[str, tuple[Variant, ...]] = {}
    for each in IMPLEMENTATIONS:
        if each.METHOD != "direct" and (other := each(kernel, target, Variant())).is_mine():
            methods.setdefault(each.METHOD, other.variants())
    rivals = [each for each in chain(*methods.values()) if each.may_be_default]
    measured = [each for each in chain(*methods.values()) if not each.may_be_default]
    default, *others = direct
    if rivals:
        rivals = [*direct[:2], *rivals]
        rivals.sort(key=lambda variant: implementation_for(kernel, target, variant).cycles())
        # The cost is rough, so the best direct variant is always measured too.
        default, *others = *rivals[: _MOST_VARIANTS - 1], direct[0]
    return unique(*map(str, [default, *measured, *others]))
