"""The released import path of `tunemill.profiling.table.time_kernels`."""

from tunemill.profiling.table import time_kernels

__all__ = ["time_kernels"]
