"""Lets a dynamic model's programs share packed weights, by agreeing on how to pack them."""

from collections import defaultdict
from typing import Any

from tunemill.extract.lowered import KernelCall
from tunemill.kernels.tasks import Task


class Packings:
    """The variants in use so far, by the weights that they pack."""

    def __init__(self) -> None:
        self._used: dict[tuple[Any, ...], set[str]] = defaultdict(set)

    def preferred(self, task: Task, call: KernelCall) -> str:
        """The most promising variant that needs no new copy of the weights, else the default."""
        used = self._used[_weights(task, call)]
        return next((variant for variant in task.variants if variant in used), task.variants[0])

    def note(self, task: Task, call: KernelCall, variant: str) -> None:
        if any(view.is_constant for view in call.inputs[: call.operands]):
            self._used[_weights(task, call)].add(variant)


def _weights(task: Task, call: KernelCall) -> tuple[Any, ...]:
    return task.family, *(view.shape for view in call.inputs[: call.operands] if view.is_constant)
