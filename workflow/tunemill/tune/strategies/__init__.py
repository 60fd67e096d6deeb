"""Search strategies. Each variant of each task gets one, which decides what to measure next."""

from typing import Protocol

from tunemill.tune.space import Proposal


class Strategy(Protocol):
    def propose(self) -> Proposal | None:
        """The next schedule to measure, or None. Several may be asked for before any result."""

    def observe(self, proposal: Proposal, latency_us: float | None) -> None:
        """A result, or None for a failure. The default's and earlier runs' results come too."""
