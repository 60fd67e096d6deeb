"""What a server process is told, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Bind = Callable[[Sequence[Any]], Callable[[], Any]]
"""From flat NumPy inputs to the call that one caller repeats."""


@dataclass(frozen=True)
class Concurrency:
    callers: int
    threads: int
    """For all callers together."""

    @property
    def threads_per_call(self) -> int:
        return max(self.threads // self.callers, 1)


@dataclass(frozen=True)
class Deployment:
    runtime: str
    """The module under `runtimes` whose `load(concurrency, **options)` returns a `Bind`."""
    options: dict[str, Any] = field(default_factory=dict)
    has_cache: bool = False
    """Whether a first start leaves files that make later ones quicker."""
    nested_outputs: bool = False
    """Whether a call returns what the PyTorch model does, in place of a flat list."""
    operators_from: Path | None = None
    """The export of a model whose own code defines custom operators."""


class Block(NamedTuple):
    calls_per_second: float
    times_ms: Sequence[float]
