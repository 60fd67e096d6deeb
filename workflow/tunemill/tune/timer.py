"""What the timing worker does: check a built kernel's numbers, and time it beside others."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm

from tunemill.backends import spaces
from tunemill.bundle.weights import map_weights
from tunemill.config.target import RpcConfig
from tunemill.config.tuning import TuningConfig
from tunemill.runtime.threads import default_threads, use_threads
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target
from tunemill.timing import rpc
from tunemill.timing.inputs import example_arguments
from tunemill.timing.kernel_timers import ColdWeightTimer, DeviceTimer, WeightRing
from tunemill.timing.peak import measure_peak
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.plan import PlannedTask
from tunemill.tune.workers import CandidateError

# Of the largest output. The reference sums in one long chain, so it is the less exact of the two;
# a faulty schedule misses or repeats whole terms. The model's own gate comes later, and is tighter.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}

# A candidate is stopped when its best sample is this many times the best so far: by sample count.
_HOPELESS = {1: 3.0, 2: 1.3}
_NOT_WORTH_A_SECOND_CALL = 10.0
_SLOW_CALL_US = 100e3
_MOST_CACHED_BYTES = 768 << 20


class Timing(NamedTuple):
    samples: list[float]
    """Microseconds per call."""
    baseline: list[float]
    """The baseline kernel's sample just before each of those, if there was one."""


@dataclass
class _Arguments:
    tensors: list[Any]
    weights: tuple[int, ...]
    nbytes: int


class Timer:
    def __init__(
        self,
        tasks: Mapping[str, PlannedTask],
        target: Target,
        settings: TuningConfig,
        remote: RpcConfig | None,
        scratch: Path,
    ) -> None:
        self._tasks = tasks
        self._target = target
        self._settings = settings
        self._remote = remote
        self._scratch = scratch
        self._session: Any = None
        device_type = tvm_target(target).get_target_device_type()
        self._device = tvm.device(device_type, 0)
        self._arguments: dict[tuple[str, str], _Arguments] = {}
        self._baselines: dict[BuiltKernel, Any] = {}
        self._ring = None
        if remote is None:
            use_threads(default_threads(target))  # the pool that a bundle gets
        if remote is None and target.cpu is not None and not settings.cpu_flush:
            self._ring = WeightRing(max(planned.working_set for planned in tasks.values()))

    def connect(self, patience: float) -> None:
        assert self._remote is not None
        self._session = rpc.connect(self._remote, patience)
        rpc.use_threads(self._session, self._target.threads)
        self._device = self._session.device(self._device.dlpack_device_type(), 0)

    def has_device(self) -> bool:
        return bool(self._device.exist)

    def peak(self) -> float:
        return measure_peak(self._target)

    def check(self, kernel: BuiltKernel) -> None:
        self._check(kernel, self._load(kernel))

    def measure(
        self, kernel: BuiltKernel, baseline: BuiltKernel | None, best: float | None
    ) -> Timing:
        """Check and time a kernel. `best` is the time to beat: as a multiple of the baseline's,
        or without one in microseconds."""
        module = self._load(kernel)
        first_call_us = self._check(kernel, module)
        is_slow = first_call_us > _SLOW_CALL_US and self._remote is None
        if is_slow and not baseline and best and first_call_us > best * _NOT_WORTH_A_SECOND_CALL:
            return Timing([first_call_us], [])
        self._enter_model(kernel.task_id)
        clock = self._clock(kernel, module)
        beside = self._clock(baseline, self._load_baseline(baseline)) if baseline else None
        timing = Timing([], [])
        # The first sample would pay for waking the thread pool and for cold activations.
        (beside or clock).sample()
        lowest = float("inf")
        for count in range(1, self._settings.repeat + 1):
            if beside:
                timing.baseline.append(beside.sample())
            timing.samples.append(clock.sample())
            lowest = min(lowest, timing.samples[-1] / (timing.baseline[-1] if beside else 1))
            if best and count in _HOPELESS and lowest > best * _HOPELESS[count]:
                break
        return timing

    def rotate(self, kernels: Sequence[BuiltKernel], rounds: int) -> list[list[float]]:
        """One sample of each kernel per round, each round starting with another."""
        self._enter_model(kernels[0].task_id)
        clocks = [self._clock(kernel, self._load(kernel)) for kernel in kernels]
        samples: list[list[float]] = [[] for _ in kernels]
        clocks[0].sample()
        for first in range(rounds):
            for step in range(len(clocks)):
                index = (first + step) % len(clocks)
                samples[index].append(clocks[index].sample())
        return samples

    def _load(self, kernel: BuiltKernel) -> Any:
        if self._session is not None:
            return rpc.upload(self._session, kernel.path)
        return tvm.runtime.load_module(str(kernel.path))

    def _load_baseline(self, kernel: BuiltKernel) -> Any:
        if kernel not in self._baselines:
            self._baselines[kernel] = self._load(kernel)
        return self._baselines[kernel]

    def _enter_model(self, task_id: str) -> None:
        if self._ring is not None:
            self._ring.enter(self._tasks[task_id].working_set)

    def _clock(self, kernel: BuiltKernel, module: Any) -> ColdWeightTimer | DeviceTimer:
        arguments = self._arguments_of(kernel)
        if self._ring is None:
            return DeviceTimer(module, arguments.tensors, self._device, self._settings)
        return ColdWeightTimer(
            module, arguments.tensors, arguments.weights, self._ring, self._settings
        )

    def _check(self, kernel: BuiltKernel, module: Any) -> float:
        """Compare with the unscheduled kernel. Returns the call's time, in microseconds."""
        expected = map_weights(self._scratch, kernel.task_id)
        tensors = self._arguments_of(kernel).tensors
        outputs = tensors[-len(expected) :]
        # Variants store the same elements in the same order, but may group the axes otherwise.
        for tensor, reference in zip(outputs, expected, strict=True):
            tensor.copyfrom(_spoilt(reference).reshape(tensor.shape))
        start = time.perf_counter()
        module["main"](*tensors)
        self._device.sync()
        elapsed_us = (time.perf_counter() - start) * 1e6
        for tensor, reference in zip(outputs, expected, strict=True):
            check_numbers(tensor.numpy().reshape(reference.shape), reference)
        return elapsed_us

    def _arguments_of(self, kernel: BuiltKernel) -> _Arguments:
        key = kernel.task_id, kernel.variant
        arguments = self._arguments.pop(key, None) or self._make_arguments(*key)
        room = _MOST_CACHED_BYTES - arguments.nbytes
        while self._arguments and sum(each.nbytes for each in self._arguments.values()) > room:
            del self._arguments[next(iter(self._arguments))]
        self._arguments[key] = arguments
        return arguments

    def _make_arguments(self, task_id: str, variant: str) -> _Arguments:
        task = self._tasks[task_id].task
        arrays = example_arguments(task, variant, self._target, self._settings.seed)
        space = spaces.design_space(task, variant, self._target) if task.has_design_space else None
        weights = tuple(space.weights) if space else ()
        # Variants that take turns share their activations, or each would cool the other's.
        siblings = [each for key, each in self._arguments.items() if key[0] == task_id]
        inputs = len(spaces.kernel_of(task).inputs)
        tensors = []
        for index, array in enumerate(arrays):
            shared = siblings[0].tensors[index] if siblings and self._ring else None
            if shared is not None and index >= inputs:
                tensors.append(shared._create_view(array.shape))
            elif shared is not None and _holds(shared, array):
                tensors.append(shared)
            else:
                tensors.append(tvm.runtime.tensor(array, self._device))
        return _Arguments(tensors, weights, sum(array.nbytes for array in arrays))


def check_numbers(actual: np.ndarray, expected: np.ndarray) -> None:
    tolerance = _TOLERANCES.get(expected.dtype.name, 0)
    if np.array_equal(actual, expected):
        return
    if tolerance:
        exact_type = np.float64 if expected.itemsize == 8 else np.float32
        actual, expected = np.asarray(actual, exact_type), np.asarray(expected, exact_type)
        finite = np.isfinite(expected)
        if not finite.all():
            if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
                raise CandidateError("wrong", "it differs where the unscheduled one is not finite")
            actual, expected = actual[finite], expected[finite]
        error, scale = np.abs(actual - expected).max(initial=0), np.abs(expected).max(initial=0)
        if error <= tolerance * scale:
            return
        raise CandidateError(
            "wrong", f"it is off by {error:.3g} where the unscheduled kernel reaches {scale:.3g}"
        )
    raise CandidateError("wrong", "its integers differ from the unscheduled kernel's")


def _spoilt(reference: np.ndarray) -> np.ndarray:
    """What an output holds before a check: a kernel that skips an element, or adds to what it
    finds, must not pass on an earlier kernel's work. Zeros stay, as padding is never written."""
    wrong = np.nan if reference.dtype.name in _TOLERANCES else 0
    return np.where(reference == 0, reference, np.array(wrong, reference.dtype))


def _holds(tensor: Any, array: np.ndarray) -> bool:
    return tuple(tensor.shape) == array.shape and np.array_equal(tensor.numpy(), array)
