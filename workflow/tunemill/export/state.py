"""Refuses a model whose answer depends on its earlier calls, since a bundle keeps nothing.

Not everything that a call changes is state: it may be a call counter, a result kept for inspection,
or a table that is filled once. It is state if changing it or the order of calls changes an output.
"""

import contextlib
import itertools
import random
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from tunemill.accuracy import gate
from tunemill.errors import TunemillError
from tunemill.export import references
from tunemill.export.perturbations import Perturbations, Writes
from tunemill.export.snapshot import Snapshot, attribute_of
from tunemill.models.calls import FlatModule, Tensors
from tunemill.models.variations import is_integer, redrawn

_NAMES_SHOWN = 3
_REPLAY_CALLS = 256
_REPLAY_CPU_SECONDS = 1.0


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

    The model is run only if it may have changed since then, or `since` an earlier check.
    """
    now = Snapshot(module.model, like=since or start)
    before = since or start
    # Versions count too: writing token 0 into a history of zeros changes no value.
    if before.differences(now) or before.versions != now.versions or now.iterators:
        test_inputs = _test_inputs(examples)
        with _random_state_kept():
            attributes = _StateSearch(module, start, test_inputs).state()
        if attributes:
            raise TunemillError(refusal(attributes))
        now.restore()
    return now


def _test_inputs(examples: Sequence[Tensors]) -> list[Tensors]:
    """The examples and two variations. One adds 1 to integers, to move a cache's position."""
    first = examples[0]
    others = tuple(redrawn(each) if each.is_floating_point() else each for each in first)
    stepped = tuple(each + 1 if is_integer(each) else each for each in others)
    distinct: list[Tensors] = []
    for inputs in (*examples, stepped, others):
        if not any(references.identical(inputs, known) for known in distinct):
            distinct.append(inputs)
    return distinct


class _StateSearch:
    """Runs each test input as the model's first call, and keeps the answer and a snapshot."""

    def __init__(self, module: FlatModule, start: Snapshot, examples: Sequence[Tensors]) -> None:
        self.module = module
        self.start = start
        self.cases: list[tuple[Tensors, Tensors]] = []
        self.snapshots: list[Snapshot] = []
        self._unperturbed: dict[tuple[int, ...], list[Tensors]] = {}
        for inputs in examples:
            start.restore()
            if (outputs := self._run(inputs)) is not None:
                self.cases.append((inputs, outputs))
                self.snapshots.append(self._snapshot())

    def state(self) -> list[str]:
        """The attributes that carry something from one call into the answer of a later one."""
        iterators = [leaf.attribute for leaf in self.start.iterators.values()]
        self.start.restore()
        if not self.cases or not self._agrees(*self.cases[0]):
            return iterators  # with no iterator to blame it is random, and ends as `unchecked`
        order_matters = False
        for case in self._round:
            order_matters |= not self._agrees(*case)
            self.snapshots.append(self._snapshot())
        for case in self._round:
            order_matters |= not self._agrees(*case)
        late, calls = [self._snapshot()], 2 * len(self.cases)
        if not order_matters and (iterators or late[0].differences(self.snapshots[-1])):
            order_matters, replayed = self._replay()
            late, calls = [*late, self._snapshot()], calls + replayed
        if order_matters and iterators:
            self.start.restore()
            if not self._agrees(*self.cases[0]):
                return iterators
        perturbations = Perturbations(self.snapshots, late, 0 if order_matters else calls)
        suspects = perturbations.attributes
        if not order_matters and not self._is_read(perturbations, set(suspects)):
            return []
        read = (each for each in suspects if self._is_read(perturbations, {each}))
        return list(itertools.islice(read, _NAMES_SHOWN + 1)) or self._changed(late) + iterators

    @property
    def _round(self) -> list[tuple[Tensors, Tensors]]:
        """The calls after the first. Its input comes last, as a model may cache its last answer."""
        return [*self.cases[1:], self.cases[0]]

    def _replay(self) -> tuple[bool, int]:
        """Whether an answer changes in further whole rounds, and how many calls were made."""
        calls, deadline = 0, time.process_time() + _REPLAY_CPU_SECONDS
        while calls < _REPLAY_CALLS and time.process_time() < deadline:
            for inputs, expected in self._round:
                outputs = self._run(inputs)
                if outputs is None or _differ(outputs, expected):
                    return outputs is not None, calls
                calls += 1
        return False, calls

    def _changed(self, late: Sequence[Snapshot]) -> list[str]:
        others = [*self.snapshots, *late]
        return [attribute_of(path) for other in others for path in self.start.differences(other)]

    def _is_read(self, perturbations: Perturbations, attributes: set[str]) -> bool:
        """Whether other values, counts or lengths in these attributes give other answers."""
        count = len(self.cases)
        second_calls = [(at,) for at in range(1, count) or [0]]
        # What happens at a count may show only in the call after it.
        next_calls = [tuple(at % count for at in range(1, max(3, count) + 1))]
        for all_writes, orders in (
            (perturbations.of_values(attributes), second_calls),
            (perturbations.of_counts(attributes), next_calls),
        ):
            for writes, order in ((writes, order) for writes in all_writes for order in orders):
                if order not in self._unperturbed:
                    self._unperturbed[order] = list(self._answers([], order))
                if any(map(_differ, self._answers(writes, order), self._unperturbed[order])):
                    return True
        return False

    def _answers(self, writes: Writes, order: Sequence[int]) -> Iterator[Tensors]:
        """After the first call and the writes, the answers to these inputs until one raises."""
        self.snapshots[0].restore()
        for write, value in writes:
            write(value)
        for at in order:
            if (outputs := self._run(self.cases[at][0])) is None:
                return
            yield outputs

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.module.model, like=self.start)

    def _agrees(self, inputs: Tensors, expected: Tensors) -> bool:
        outputs = self._run(inputs)
        return outputs is not None and not _differ(outputs, expected)

    def _run(self, inputs: Tensors) -> Tensors | None:
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        try:
            return references.run(self.module, inputs)
        except Exception:  # a test input may be outside what the model accepts
            return None


def _differ(outputs: Tensors, expected: Tensors) -> bool:
    return not (references.identical(outputs, expected) or gate.compare(outputs, expected).passed)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
