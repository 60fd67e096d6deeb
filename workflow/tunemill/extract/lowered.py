"""The lowered graphs as extract stores them, for compile and `tunemill graph` to read."""

from tunemill.extract.views import Buffer, View
from tunemill.kernels.tasks import Task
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


class LoweredGraph(Value):
    inputs: tuple[View, ...]
    calls: tuple[KernelCall, ...]
    outputs: tuple[View, ...]
    tasks: dict[str, Task]
    """By id."""
    equivalents: dict[str, tuple[str, ...]]
    """For a task that an unrolled loop's steps share: each step's own id, whose records fit it."""


class LoweredModel(Record):
    FORMAT = "tunemill-lowered"
    VERSION = 2

    segments: dict[str, LoweredGraph]
