"""Refuses a model whose answer depends on its earlier calls, since a bundle keeps nothing.

What a call changes is not yet state: it may be a call counter, a result kept for inspection, or a
table that is filled once. It is state if the order of calls, or a change to it, moves an output.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tunemill.errors import TunemillError
from tunemill.models import accuracy, references
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.snapshot import Snapshot, unequal
from tunemill.models.variations import redrawn

_NAMES_SHOWN = 3
_LATE_COUNTS = (720_720_000 - 1, 720_720_000)
"""Stand for a counter after many calls. The second is a multiple of most periods."""


def refusal(attributes: Iterable[str]) -> str:
    names = list(dict.fromkeys(attributes))
    shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
    return (
        f"the model keeps state between calls in {shown}, and a bundle holds none; "
        "make the state an input of forward, and return its new value for the next call"
    )


def refuse_state(
    module: FlatModule, start: Snapshot, examples: Sequence[Tensors], since: Snapshot | None = None
) -> Snapshot:
    """`start` is from before the model's first call. Returns the model as it is now.

    The model is run only if it has changed since then, or `since` an earlier check.
    """
    now = Snapshot(module.model, like=since or start)
    if (since or start).differences(now):
        attributes = _Calls(module, start, _probes(examples)).state()
        if attributes:
            raise TunemillError(refusal(attributes))
        now.restore()
    return now


def _probes(examples: Sequence[Tensors]) -> list[Tensors]:
    """With a next step of the first example: a cache shows only once its position moves."""
    first = examples[0]
    others = tuple(redrawn(each) if each.is_floating_point() else each for each in first)
    stepped = tuple(each + 1 if _is_integer(each) else each for each in others)
    probes: list[Tensors] = []
    for inputs in (*examples, stepped, others):
        if not any(references.identical(inputs, known) for known in probes):
            probes.append(inputs)
    return probes


def _is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


class _Calls:
    """Each probe as the model's first call: its answer, and the model after it."""

    def __init__(self, module: FlatModule, start: Snapshot, probes: Sequence[Tensors]) -> None:
        self.module = module
        self.start = start
        self.cases: list[tuple[Tensors, Tensors]] = []
        self.snapshots: list[Snapshot] = []
        for inputs in probes:
            start.restore()
            if (outputs := self._run(inputs)) is not None:
                self.cases.append((inputs, outputs))
                self.snapshots.append(Snapshot(module.model, like=start))

    def state(self) -> list[str]:
        """The attributes that carry something from one call into the answer of a later one."""
        self.start.restore()
        if not self.cases or not self._agrees(*self.cases[0]):
            return []  # it is random, which makes it `unchecked`
        order_matters = False
        for case in [*self.cases[1:], self.cases[0]]:
            order_matters |= not self._agrees(*case)
            self.snapshots.append(Snapshot(self.module.model, like=self.start))
        base = self.snapshots[0]
        changing = {path for other in self.snapshots[1:] for path in base.differences(other)}
        groups: dict[str, list[str]] = {}
        for path, leaf in base.leaves.items():
            if path in changing:
                groups.setdefault(leaf.attribute, []).append(path)
        if not order_matters and not self._is_read(list(itertools.chain(*groups.values()))):
            return []
        read = (attribute for attribute, paths in groups.items() if self._is_read(paths))
        return list(itertools.islice(read, _NAMES_SHOWN + 1)) or self._changed()

    def _changed(self) -> list[str]:
        return [
            (other.leaves.get(path) or self.start.leaves[path]).attribute
            for other in self.snapshots
            for path in self.start.differences(other)
        ]

    def _is_read(self, paths: Sequence[str]) -> bool:
        """Whether other values in these leaves give other answers."""
        base = self.snapshots[0]
        arrays, numbers = {}, []
        for path in paths:
            value = base.leaves[path].value
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                noise = (1 + value.abs()) * (1 + torch.rand_like(value))
                arrays[path] = torch.where(self._changing_elements(path), value + noise, value)
            elif type(value) in (int, float) or (torch.is_tensor(value) and value.numel() == 1):
                numbers.append(path)
        counts = [
            {path: _with_value(base.leaves[path].value, count) for path in numbers}
            for count in _LATE_COUNTS
        ]
        for changes in filter(None, [arrays, *counts]):
            for inputs, expected in self._second_calls:
                base.restore()
                for path, value in changes.items():
                    if write := base.leaves[path].write:
                        write(value)
                outputs = self._run(inputs)
                if outputs is not None and not accuracy.compare(outputs, expected).passed:
                    return True
        return False

    @functools.cached_property
    def _second_calls(self) -> list[tuple[Tensors, Tensors]]:
        """After the first probe. Not that one again: a model may keep its last answer for it."""
        calls = []
        for inputs, _ in self.cases[1:] or self.cases:
            self.snapshots[0].restore()
            if (outputs := self._run(inputs)) is not None:
                calls.append((inputs, outputs))
        return calls

    def _changing_elements(self, path: str) -> torch.Tensor:
        """The rest of an array may be constants, such as the margin of a padded copy."""
        value = self.snapshots[0].leaves[path].value
        changing = torch.zeros_like(value, dtype=torch.bool)
        for snapshot in self.snapshots[1:]:
            other = snapshot.leaves[path].value if path in snapshot.leaves else None
            if isinstance(other, torch.Tensor) and other.shape == value.shape:
                changing |= unequal(other, value)
        return changing

    def _agrees(self, inputs: Tensors, expected: Tensors) -> bool:
        outputs = self._run(inputs)
        return outputs is not None and accuracy.compare(outputs, expected).passed

    def _run(self, inputs: Tensors) -> Tensors | None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                return references.run(self.module, inputs)
            except Exception:  # a probe may be outside what the model accepts
                return None


def _with_value(like: Any, count: int) -> Any:
    if not isinstance(like, torch.Tensor):
        return type(like)(count)
    return like if like.dtype == torch.bool else torch.full(like.shape, count).to(like.dtype)
