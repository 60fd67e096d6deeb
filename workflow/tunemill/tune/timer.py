"""What the timing worker does: check a built kernel's numbers, and time it beside others."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tunemill.accuracy.numbers import difference, largest
from tunemill.arithmetic.narrow import BFLOAT16
from tunemill.backends import spaces
from tunemill.bundle.weights import map_weights
from tunemill.kernels.kernel import FusedKernel, Kernel, Precision
from tunemill.kernels.product import Product
from tunemill.kernels.tasks import Alternative, PlacedCall
from tunemill.runtime.threads import default_threads, use_threads
from tunemill.targets.gpus import why_not_tunable
from tunemill.timing.device import Device, RemoteDevice
from tunemill.timing.inputs import example_arguments, required_range
from tunemill.timing.kernel_timers import ColdWeightTimer, Evaluator, WeightRing
from tunemill.timing.peak import measure_peak
from tunemill.timing.rotation import rotate
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.in_model import Finalist, compare_in_models, time_in_models
from tunemill.tune.workers import CandidateError, WorkerSetup

# As a part of the largest output. They allow for the reference, which sums in one long chain; a
# faulty schedule misses or repeats whole terms. The model's own gate comes later, and is tighter.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 3e-2, "bfloat16": 1e-1}

# After this many samples, a candidate is stopped if it takes this many times the best time.
_HOPELESS = {1: 3.0, 2: 1.3}
_NOT_WORTH_A_SECOND_CALL = 10.0
_SLOW_CALL_US = 100e3
_MOST_CACHED_BYTES = 768 << 20


class Timing(NamedTuple):
    samples: list[float]
    """Microseconds per call."""
    baseline: list[float]
    """The baseline kernel's sample just before each of those, if there was one."""


class _Arguments(NamedTuple):
    tensors: list[Any]
    weights: list[int]
    activations: list[int]
    nbytes: int


@dataclass
class Timer(WorkerSetup):
    def __post_init__(self) -> None:
        self._device = Device(self.target)
        self._arguments: dict[tuple[str, str], _Arguments] = {}
        self._load_baseline = functools.cache(self._load)
        self._ring = None
        if self.remote is None:
            use_threads(default_threads(self.target))  # as many as a bundle gets
            if self.target.cpu is not None and not self.settings.cpu_flush:
                self._ring = WeightRing(max(each.working_set for each in self.tasks.values()))

    def connect(self, patience: float) -> None:
        assert self.remote is not None
        self._device = RemoteDevice(self.target, self.remote, patience)

    def why_no_device(self) -> str | None:
        """In words that can follow the target's name. Asked here: CUDA does not survive a fork."""
        target = self.target
        if not self._device.handle.exist:
            return f"has no {target.tvm['kind']} device to be timed on"
        if target.is_gpu and self.remote is None:
            return why_not_tunable(target)
        return None

    def peak(self, precision: Precision) -> float:
        return measure_peak(self.target, precision=precision)

    def check(self, kernel: BuiltKernel) -> None:
        self._check(kernel, self._load(kernel))

    def measure(
        self, kernel: BuiltKernel, baseline: BuiltKernel | None, best: float | None
    ) -> Timing:
        """Check and time a kernel. `best` is the time to beat: as a multiple of the baseline's,
        or in microseconds if there is no baseline."""
        module = self._load(kernel)
        first_call_us = self._check(kernel, module)
        is_slow = first_call_us > _SLOW_CALL_US and self.remote is None
        if is_slow and not baseline and best and first_call_us > best * _NOT_WORTH_A_SECOND_CALL:
            return Timing([first_call_us], [])
        sample = self._sampler(kernel, module)
        beside = self._sampler(baseline, self._load_baseline(baseline)) if baseline else None
        self._warm_up(kernel, beside or sample)
        timing, lowest = Timing([], []), math.inf
        for count in range(1, self.settings.repeat + 1):
            if beside:
                timing.baseline.append(beside())
            timing.samples.append(sample())
            lowest = min(lowest, timing.samples[-1] / (timing.baseline[-1] if beside else 1))
            if best and count in _HOPELESS and lowest > best * _HOPELESS[count]:
                break
        return timing

    def rotate(self, kernels: Sequence[BuiltKernel], rounds: int) -> list[list[float]]:
        """One sample of each kernel per round."""
        modules = list(map(self._load, kernels))
        samplers = list(map(self._sampler, kernels, modules))
        self._warm_up(kernels[0], samplers[0])
        return list(rotate(samplers, rounds, lambda sample, _: sample()).values())

    def rotate_in_models(
        self,
        models: Sequence[Sequence[PlacedCall]],
        kernels: Mapping[str, Sequence[BuiltKernel]],
        rounds: int,
    ) -> dict[str, list[float]]:
        """By task, each kernel's latency. Empty where weights cannot be timed cold."""
        if self._ring is None:
            return {}
        with self._finalists(kernels, self._ring) as finalists:
            return time_in_models(models, finalists, self._ring, rounds)

    def compare_in_models(
        self,
        models: Sequence[Sequence[PlacedCall]],
        kernels: Mapping[str, BuiltKernel],
        alternatives: Sequence[Alternative],
        rounds: int,
    ) -> dict[Alternative, float]:
        """Each one's time over its default calls'. Empty where weights cannot be timed cold."""
        if self._ring is None:
            return {}
        with self._finalists({id: [each] for id, each in kernels.items()}, self._ring) as winners:
            return compare_in_models(models, winners, alternatives, self._ring, rounds)

    @contextmanager
    def _finalists(
        self, kernels: Mapping[str, Sequence[BuiltKernel]], ring: WeightRing
    ) -> Iterator[dict[str, list[Finalist]]]:
        """Their functions work for as long as their modules are kept."""
        modules = {kernel: self._load(kernel) for own in kernels.values() for kernel in own}
        finalists = {
            task: [Finalist(modules[each]["main"], *self._arguments_of(each)[:3]) for each in own]
            for task, own in kernels.items()
        }
        ring.resize(max(self.tasks[task].working_set for task in kernels))
        yield finalists

    def _load(self, kernel: BuiltKernel) -> Any:
        return self._device.load_file(kernel.path)

    def _warm_up(self, kernel: BuiltKernel, sample: Callable[[], float]) -> None:
        """The first sample would pay for waking the thread pool and for cold activations."""
        if self._ring is not None:
            self._ring.resize(self.tasks[kernel.task_id].working_set)
        sample()

    def _sampler(self, kernel: BuiltKernel, module: Any) -> Callable[[], float]:
        (tensors, weights, *_), settings = self._arguments_of(kernel), self.settings
        if self._ring is not None:
            return ColdWeightTimer(module["main"], tensors, weights, self._ring, settings).sample
        shortest_ms = math.ceil(settings.min_repeat_ms)
        evaluator = Evaluator(settings.number, 1, shortest_ms, settings.cpu_flush)
        evaluate = evaluator.bind(module, self._device.handle, tensors)
        return lambda: evaluate()[0]

    def _check(self, kernel: BuiltKernel, module: Any) -> float:
        """Compare with the unscheduled kernel. Returns the call's time, in microseconds."""
        expected = map_weights(self.scratch, kernel.task_id)
        tensors = self._arguments_of(kernel).tensors
        outputs = list(zip(tensors[-len(expected) :], expected, strict=True))
        # Variants store the same elements in the same order, but may give them another shape.
        for tensor, reference in outputs:
            tensor.copyfrom(_wrong_values(reference).reshape(tensor.shape))
        start = time.perf_counter()
        module["main"](*tensors)
        self._device.handle.sync()
        elapsed_us = (time.perf_counter() - start) * 1e6
        described = spaces.kernel_of(self.tasks[kernel.task_id].task)
        for tensor, reference in outputs:
            check_numbers(tensor.numpy().reshape(reference.shape), reference, described)
        return elapsed_us

    def _arguments_of(self, kernel: BuiltKernel) -> _Arguments:
        """From a cache that drops those that were used longest ago."""
        key = kernel.task_id, kernel.variant
        arguments = self._arguments.pop(key, None) or self._make_arguments(*key)
        room = _MOST_CACHED_BYTES - arguments.nbytes
        while self._arguments and sum(each.nbytes for each in self._arguments.values()) > room:
            del self._arguments[next(iter(self._arguments))]
        self._arguments[key] = arguments
        return arguments

    def _make_arguments(self, task_id: str, variant: str) -> _Arguments:
        task = self.tasks[task_id].task
        arrays = example_arguments(task, variant, self.target, self.settings.seed)
        implementation = spaces.implementation_of(task, variant, self.target)
        inputs, function = implementation.kernel.inputs, implementation.function()
        # The ring's bytes are no valid indices or divisors, so such arguments stay in place.
        free = [
            position
            for position in range(len(inputs) if task.has_design_space else 0)
            if required_range(function, position, {}) is None
        ]
        weights = [position for position in free if inputs[position].constant]
        activations = [*sorted({*free} - {*weights}), *range(len(inputs), len(arrays))]
        # Variants share their activations, or they would evict each other's when they take turns.
        siblings = [each for key, each in self._arguments.items() if key[0] == task_id]
        tensors = []
        for index, array in enumerate(arrays):
            shared = siblings[0].tensors[index] if siblings and self._ring else None
            if shared is not None and index >= len(inputs):
                tensors.append(shared._create_view(array.shape))
            elif shared is not None and np.array_equal(shared.numpy(), array):
                tensors.append(shared)
            else:
                tensors.append(self._device.tensor(array))
        return _Arguments(tensors, weights, activations, sum(array.nbytes for array in arrays))


def check_numbers(actual: np.ndarray, expected: np.ndarray, kernel: Kernel | None = None) -> None:
    tolerance, last_place = _TOLERANCES.get(expected.dtype.name), 0.0
    if expected.dtype == BFLOAT16:
        actual, expected = (each.view("bfloat16") for each in (actual, expected))
        tolerance, last_place = _TOLERANCES["float32"], 2**-7
    allowed = tolerance * largest(expected[np.isfinite(expected)]) if tolerance else None
    if isinstance(kernel, Product) and kernel.precision == "int8" and not kernel.epilogue.costly:
        allowed, last_place = 0, 0  # integer sums have no rounding, in whatever order
    elif isinstance(kernel, FusedKernel) and kernel.quantizes and expected.itemsize == 1:
        allowed = 1  # the float's last bit may decide which way it is rounded
    if problem := difference(actual, expected, allowed, last_place):
        raise CandidateError("wrong", f"it differs from the unscheduled kernel: {problem}")


def _wrong_values(reference: np.ndarray) -> np.ndarray:
    """What an output holds before a check, so that a kernel that skips an element, or adds to what
    it finds, cannot pass. Zeros stay, since kernels never write their padding."""
    is_float = reference.dtype.name in _TOLERANCES
    wrong = np.array(np.nan, reference.dtype) if is_float else ~reference
    if reference.dtype == np.uint8:  # 127 and 128 are each other's complements
        wrong = reference ^ 128
    return np.where(reference == 0, reference, wrong)
