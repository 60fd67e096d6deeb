"""The contract between a kernel and a backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tvm
from tvm import tirx

from tunemill.kernels.kernel import Kernel, Precision
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Target


@dataclass(frozen=True)
class Implementation(ABC):
    """How one backend computes one kernel family in some number types, by one method."""

    KERNEL: ClassVar[type[Kernel]]
    PRECISIONS: ClassVar[tuple[Precision, ...]] = ("float32",)
    METHOD: ClassVar[str] = "direct"

    kernel: Kernel
    target: Target
    variant: Variant
    """`is_mine` and `variants` are asked before it is chosen, so they ignore it."""

    def is_mine(self) -> bool:
        """Extend this to ask for certain shapes, or for the processor's features."""
        return type(self.kernel) is self.KERNEL and self.kernel.precision in self.PRECISIONS

    @property
    def precision(self) -> Precision:
        """The type in which it multiplies: the kernel's, or a wider one."""
        return self.kernel.precision

    def variants(self) -> tuple[Variant, ...]:
        """The most promising one first."""
        return (Variant(),)

    def cycles(self) -> float:
        """A rough cost. It is needed only where several methods compete for a kernel."""
        raise NotImplementedError

    @abstractmethod
    def function(self) -> tirx.PrimFunc:
        """The unscheduled kernel. Its arguments are the inputs, then the outputs."""

    def workload(self) -> tvm.IRModule:
        return tvm.IRModule({"main": self.function().with_attr("global_symbol", "main")})

    def suits(self, weight: np.ndarray) -> bool:
        """Whether it is accurate with these weights, which a task does not describe."""
        return True

    def pack(self, index: int, array: np.ndarray) -> np.ndarray:
        """The flat array of an input, rearranged as this variant takes it."""
        return array

    def argument(self, index: int, array: np.ndarray, parameter: tirx.Buffer) -> np.ndarray:
        """The flat array of an input as the function takes it, which may be in words."""
        packed = np.ascontiguousarray(self.pack(index, array)).reshape(-1)
        return packed.view(str(parameter.dtype)).reshape(tuple(map(int, parameter.shape)))
