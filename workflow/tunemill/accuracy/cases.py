"""The inputs that a model is checked on, with PyTorch's answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    """Flat inputs, and PyTorch's flat answers to them."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    exact: tuple[Any, ...] | None = None
    """The outputs in float64, if the model runs in it."""
    skipped_outputs: tuple[int, ...] = ()
    """The outputs that have no one right answer on a hard input."""

    def converted(self, convert: Callable[[Any], Any]) -> "Case":
        exact = tuple(map(convert, self.exact)) if self.exact else None
        inputs, outputs = tuple(map(convert, self.inputs)), tuple(map(convert, self.outputs))
        return Case(inputs, outputs, exact, self.skipped_outputs)


@dataclass(frozen=True)
class CaseSet:
    """All that a model is checked on at one shape."""

    cases: Sequence[Case]
    hard: Mapping[str, Case] = field(default_factory=dict)
    steady_outputs: tuple[int, ...] | None = None

    def described(self) -> dict[str, Case]:
        """By the words that name each case in a reason."""
        count = len(self.cases)
        plain = {f"on input {at} of {count}": case for at, case in enumerate(self.cases, start=1)}
        return plain | {f"on the input with {name}": case for name, case in self.hard.items()}
