"""Two ways to take one timing sample of a kernel, in microseconds per call."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tunemill.bundle.weights import ALIGNMENT
from tunemill.config.tuning import TuningConfig
from tunemill.runtime.tensors import to_tvm
from tunemill.runtime.weights import arena

_LARGEST_RING = 384 << 20
_LARGEST_CACHED_RING = 96 << 20
_MOST_CALLS_PREPARED = 64


class WeightRing:
    """Stands in for a model's weights: memory that calls walk through, and come back to only
    after as many bytes as one inference touches. So each call finds its weights in whichever
    cache the model would leave them in."""

    def __init__(self, largest_working_set: int) -> None:
        count = min(largest_working_set, _LARGEST_RING) // 4
        self._floats = arena(4 * count).view(np.float32)
        pattern = np.random.default_rng(0).uniform(-0.05, 0.05, 1 << 16).astype(np.float32)
        for start in range(0, count, len(pattern)):
            self._floats[start : start + len(pattern)] = pattern[: count - start]
        self._length = count
        self._next = 0

    def enter(self, working_set: int) -> None:
        self._length = min(working_set // 4, len(self._floats))
        if working_set <= _LARGEST_CACHED_RING:
            # Builds have run since the last sample, and a running model has no such pause.
            self._floats[: self._length : ALIGNMENT // 4].max(initial=0)

    def instead_of(self, weight: Any) -> Any:
        """The next stretch of the ring in the weight's shape, or the weight if none can be."""
        shape = tuple(weight.shape)
        count = math.prod(shape)
        if weight.dtype != "float32" or count > self._length:
            return weight
        start = self._next if self._next + count <= self._length else 0
        self._next = start + count + -count % (ALIGNMENT // 4)
        return to_tvm(self._floats[start : start + count].reshape(shape))


class ColdWeightTimer:
    """Times single calls on this processor, with warm activations and cold weights."""

    def __init__(
        self,
        module: Any,
        arguments: Sequence[Any],
        weights: Sequence[int],
        ring: WeightRing,
        settings: TuningConfig,
    ) -> None:
        self._module = module
        self._function = module["main"]
        self._arguments = arguments
        self._weights = weights
        self._ring = ring
        self._settings = settings
        self._last_ns = math.inf

    def sample(self) -> float:
        """The median call, which a stray interrupt does not move."""
        times: list[int] = []
        ns_left = self._settings.min_repeat_ms * 1e6
        while len(times) < self._settings.number or ns_left > 0:
            wanted = max(1, self._settings.number - len(times), math.ceil(ns_left / self._last_ns))
            prepared = [self._cold_arguments() for _ in range(min(wanted, _MOST_CALLS_PREPARED))]
            for arguments in prepared:
                start = time.perf_counter_ns()
                self._function(*arguments)
                times.append(time.perf_counter_ns() - start)
            ns_left -= sum(times[-len(prepared) :])
            self._last_ns = max(1, times[-1])
        return statistics.median(times) / 1e3

    def _cold_arguments(self) -> list[Any]:
        arguments = list(self._arguments)
        for index in self._weights:
            arguments[index] = self._ring.instead_of(arguments[index])
        return arguments


class DeviceTimer:
    """Times with TVM's own evaluator, which runs on the device and synchronizes it."""

    def __init__(
        self, module: Any, arguments: Sequence[Any], device: Any, settings: TuningConfig
    ) -> None:
        self._module = module
        self._arguments = arguments
        self._evaluate = module.time_evaluator(
            "main",
            device,
            number=settings.number,
            min_repeat_ms=math.ceil(settings.min_repeat_ms),
            f_preproc="cache_flush_cpu_non_first_arg" if settings.cpu_flush else "",
        )

    def sample(self) -> float:
        return self._evaluate(*self._arguments).mean * 1e6
