"""The released import path of `tunemill.benchmark.kernels.alone.Evaluator`."""

from tunemill.benchmark.kernels.alone import Evaluator

__all__ = ["Evaluator"]
