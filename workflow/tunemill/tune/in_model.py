"""Times the finalists of all tasks, and alternatives, inside their running models.

Alone, a kernel finds its input in its own cores' caches, and no other kernel evicts anything. Here
the kernels run in the model's order and on its memory plan, each task's finalists taking turns.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from tunemill.kernels.tasks import Alternative, PlacedCall
from tunemill.runtime.tvm_tensors import to_tvm
from tunemill.runtime.weights import arena
from tunemill.timing.kernel_timers import WeightRing, fill_with_ordinary_numbers

_FINALISTS_SECONDS, ALTERNATIVES_SECONDS = 4.0, 2.0
_ALTERNATIVES_REPEATS = 4
"""They have fewer turns in a round than finalists, and so take more rounds."""
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Finalist:
    function: Callable[..., None]
    tensors: Sequence[Any]
    """Valid arguments."""
    weights: Sequence[int]
    """The positions to take from the ring."""
    activations: Sequence[int]
    """The positions that may hold any numbers, and so can lie in the model's memory."""


def time_in_models(
    models: Sequence[Sequence[PlacedCall]],
    finalists: Mapping[str, Sequence[Finalist]],
    ring: WeightRing,
    most_rounds: int,
) -> dict[str, list[float]]:
    """By task: each finalist's microseconds for a call. Calls of other tasks are left out."""
    model = _Model(models, finalists, ring)
    turns, draw = max(map(len, finalists.values())), random.Random(0)

    def run(chosen: Mapping[str, int]) -> dict[str, float]:
        times = defaultdict(list)
        for call, microseconds in model.run(chosen):
            times[call.task].append(microseconds)
        return {task: float(np.mean(each)) for task, each in times.items()}

    run({})
    runs = []
    for _ in _rounds(most_rounds, _FINALISTS_SECONDS):
        orders = {task: draw.sample(range(len(own)), len(own)) for task, own in finalists.items()}
        for turn in range(turns):
            chosen = {task: order[turn % len(order)] for task, order in orders.items()}
            runs.append((chosen, run(chosen)))

    totals, medians = np.array([sum(times.values()) for _, times in runs]), {}
    for task in runs[0][1]:
        own = np.array([times[task] for _, times in runs])
        turn_of, others = np.array([chosen[task] for chosen, _ in runs]), totals - own
        if np.median(others) >= np.median(own):
            # Relative to the other tasks' time, which cancels what slowed the whole run.
            own *= np.median(others) / others
        medians[task] = [float(np.median(own[turn_of == at])) for at in range(len(finalists[task]))]
    return medians


def compare_in_models(
    models: Sequence[Sequence[PlacedCall]],
    winners: Mapping[str, Sequence[Finalist]],
    alternatives: Sequence[Alternative],
    ring: WeightRing,
    most_rounds: int,
) -> dict[Alternative, float]:
    """Each one's time as a multiple of its default calls'. The models take turns with none of the
    alternatives, and with each set of those that replace different calls."""
    model = _Model(models, winners, ring)
    turns: list[set[str]] = []
    for key in (each.key for each in alternatives):
        rivals = {other for call in model.calls if key in call.unless for other in call.unless}
        if (turn := next((turn for turn in turns if not turn & rivals), None)) is None:
            turns.append(turn := set())
        turn.add(key)

    model.run({})
    times: dict[tuple[str, bool, str], list[float]] = defaultdict(list)
    for _ in _rounds(_ALTERNATIVES_REPEATS * most_rounds, ALTERNATIVES_SECONDS):
        for taken in (set(), *turns):
            for call, microseconds in model.run({}, taken):
                for key in [call.only_in] if call.only_in else () if taken else call.unless:
                    times[key, bool(taken), call.task].append(microseconds)

    def total(key: str, is_taken: bool, tasks: Sequence[str]) -> float:
        return sum(float(np.median(times[key, is_taken, task])) for task in tasks)

    return {
        each: total(each.key, True, each.other) / total(each.key, False, each.default)
        for each in alternatives
    }


def _rounds(most: int, seconds: float) -> Iterator[int]:
    deadline = time.monotonic() + seconds
    return takewhile(lambda done: done < _FEWEST_ROUNDS or time.monotonic() < deadline, range(most))


class _Model:
    """The calls of these tasks, one model's after another's."""

    def __init__(
        self,
        models: Sequence[Sequence[PlacedCall]],
        finalists: Mapping[str, Sequence[Finalist]],
        ring: WeightRing,
    ) -> None:
        self.calls = [call for model in models for call in model if call.task in finalists]
        self._finalists, self._ring = finalists, ring
        self._placed = _placed_arguments(self.calls, finalists)

    def run(
        self, chosen: Mapping[str, int], taken: Set[str] | None = None
    ) -> list[tuple[PlacedCall, float]]:
        """Each call's microseconds. Without `taken`, both sides of every alternative run."""
        prepared = []
        for call, arguments in zip(self.calls, self._placed, strict=True):
            if taken is None or (call.only_in in (None, *taken) and taken.isdisjoint(call.unless)):
                turn = chosen.get(call.task, 0)
                finalist, given = self._finalists[call.task][turn], enumerate(arguments[turn])
                cold = [
                    self._ring.instead_of(x) if at in finalist.weights else x for at, x in given
                ]
                prepared.append((call, finalist.function, cold))
        times = []
        for call, function, tensors in prepared:
            start = time.perf_counter_ns()
            function(*tensors)
            times.append((call, (time.perf_counter_ns() - start) / 1e3))
        return times


def _placed_arguments(
    calls: Sequence[PlacedCall], finalists: Mapping[str, Sequence[Finalist]]
) -> list[list[list[Any]]]:
    """For each call, and each finalist of its task."""

    def places(call: PlacedCall, finalist: Finalist) -> dict[int, slice]:
        starts = {at: call.offsets[at] for at in finalist.activations}
        tensors = finalist.tensors
        return {
            at: slice(start, start + math.prod(tensors[at].shape) * tensors[at].dtype.itemsize)
            for at, start in starts.items()
            if start is not None
        }

    def in_memory(tensor: Any, place: slice) -> Any:
        return to_tvm(memory[place].view(str(tensor.dtype)).reshape(tuple(tensor.shape)))

    found = [[(each, places(call, each)) for each in finalists[call.task]] for call in calls]
    ends = (place.stop for row in found for _, own in row for place in own.values())
    memory = arena(max(ends, default=1))
    fill_with_ordinary_numbers(memory)
    return [
        [
            [in_memory(x, own[at]) if at in own else x for at, x in enumerate(finalist.tensors)]
            for finalist, own in row
        ]
        for row in found
    ]
