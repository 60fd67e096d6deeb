"""The stock backend: kernels of TVM's own lowering, which TVM's own rules search."""

import tvm
from tvm import tirx

from tunemill.arithmetic.means import with_wide_means
from tunemill.backends.cpu.generic import CpuGeneric
from tunemill.backends.implementation import Implementation
from tunemill.kernels.generic import Stock
from tunemill.targets.tvm_target import tvm_target


class StockOnCpu(CpuGeneric):
    """Without a tuning record, it is scheduled as a generic kernel is."""

    KERNEL = Stock

    def function(self) -> tirx.PrimFunc:
        return with_wide_means(self.kernel.load())


class StockOnGpu(Implementation):
    KERNEL = Stock
    kernel: Stock

    def is_mine(self) -> bool:
        return self.target.is_gpu and super().is_mine()

    def function(self) -> tirx.PrimFunc:
        return with_wide_means(self.kernel.load())

    def default_schedule(self) -> tvm.IRModule:
        from tvm.s_tir import dlight

        gpu = dlight.gpu
        rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
        with tvm_target(self.target):
            return dlight.ApplyDefaultSchedule(*rules)(self.workload())
