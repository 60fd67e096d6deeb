"""The lowered graphs as extract stores them, for compile and `tunemill graph` to read."""

from collections.abc import Iterable

from pydantic import Field

from tunemill.extract.views import Buffer, View
from tunemill.kernels.tasks import Alternative, Task
from tunemill.support.records import Record, Value

LOWERED_FILE = "graphs.json"


class KernelCall(Value):
    task: str
    inputs: tuple[View, ...]
    operands: int
    """How many of the inputs are the family's own. The rest belong to its expressions."""
    outputs: tuple[Buffer, ...]
    modules: tuple[str, ...]
    origins: tuple[int, ...]
    """The places, in the graph before fusion, of the kernels that it is made of."""


class Replacement(Value):
    """One place in a graph where an alternative applies."""

    alternative: Alternative
    places: tuple[int, ...]
    """Of the calls that it replaces. Its own run where the last of them did."""
    calls: tuple[KernelCall, ...]


class LoweredGraph(Value):
    inputs: tuple[View, ...]
    calls: tuple[KernelCall, ...]
    outputs: tuple[View, ...]
    tasks: dict[str, Task]
    """By id."""
    equivalents: dict[str, tuple[str, ...]]
    """For a task that an unrolled loop's steps share: each step's own id, whose records fit it."""
    replacements: tuple[Replacement, ...] = ()
    other_tasks: dict[str, Task] = Field(default_factory=dict)
    """Those that only replacements call."""

    def taking(self, alternatives: Iterable[Alternative]) -> "LoweredGraph":
        """With these applied. Where two replace the same call, the earlier one is."""
        changed: dict[int, tuple[KernelCall, ...]] = {}
        for alternative in alternatives:
            for each in self.replacements:
                if each.alternative == alternative and changed.keys().isdisjoint(each.places):
                    changed |= dict.fromkeys(each.places, ()) | {each.places[-1]: each.calls}
        calls = tuple(new for at, call in enumerate(self.calls) for new in changed.get(at, (call,)))
        known = self.tasks | self.other_tasks
        tasks = {call.task: known[call.task] for call in calls}
        update = {"calls": calls, "tasks": tasks, "replacements": (), "other_tasks": {}}
        return self.model_copy(update=update)


class LoweredModel(Record):
    FORMAT = "tunemill-lowered"
    VERSION = 3

    segments: dict[str, LoweredGraph]
