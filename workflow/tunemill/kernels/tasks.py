"""Tuning tasks: the kernels of a model, described without its weights."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from tunemill.kernels.variant import Variant
from tunemill.support.records import Record, Value, digest

WORKLOAD_VERSION = 1
"""Part of every task's id. Raising it orphans every record, which `tests/released/` forbids."""


@functools.cache
def schedules_digest() -> str:
    """Changes whenever a design space may have. Unlike the spaces, it needs no TVM."""
    package = Path(__file__).parents[1]
    files = sorted([*package.glob("kernels/**/*.py"), *package.glob("backends/**/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:24]


class Task(Value):
    """One kernel. Equal kernels have equal ids, in any model and on any machine."""

    id: str
    name: str
    family: str
    flops: int
    bytes: int
    """The size of the kernel's arguments."""
    variants: tuple[str, ...]
    """The names of its variants, the default first. Each is a MetaSchedule workload of its own,
    and the fastest one is compiled."""
    kernel: dict[str, Any]
    """The fields of the kernel, from which a backend makes the workloads."""

    @property
    def has_design_space(self) -> bool:
        """Whether its candidates come from our knobs. Otherwise TVM's own rules generate them."""
        return self.family != "stock"

    @property
    def precision(self) -> str:
        return self.kernel.get("precision", "float32")

    @property
    def can_beat_peak(self) -> bool:
        return any(Variant.named(name).can_beat_peak for name in self.variants)


class TaskUse(Value):
    task: Task
    calls: int


class Alternative(Value):
    """Other kernels for a few calls of a model. Tuning times both, and compile takes the faster."""

    name: str
    default: tuple[str, ...]
    other: tuple[str, ...]
    """Both are task ids, one for each call."""

    @property
    def key(self) -> str:
        return digest(f"{self.default} {self.other}".encode())[:16]

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.default + self.other


class PlacedCall(Value):
    task: str
    offsets: tuple[int | None, ...]
    """Where each argument lies in the model's memory, in bytes. None for a constant."""
    only_in: str | None = None
    """The key of the alternative that it is a call of."""
    unless: tuple[str, ...] = ()
    """The keys of the alternatives that replace it."""


class TaskList(Record):
    """What the extract stage finds in one model for one target."""

    FORMAT = "tunemill-tasks"
    VERSION = 3

    tasks: tuple[TaskUse, ...]
    calls: tuple[PlacedCall, ...] = ()
    """In the order in which they run, with those of the alternatives. Version 1 has none."""
    alternatives: tuple[Alternative, ...] = ()
    other_tasks: tuple[TaskUse, ...] = ()
    """Those that only alternatives call."""

    @property
    def task_ids(self) -> tuple[str, ...]:
        return tuple(use.task.id for use in self.tasks)

    @property
    def all_tasks(self) -> tuple[TaskUse, ...]:
        """Each alternative's follow those that they would replace, to be tuned in the same job."""
        places = {call.task: at for at, call in reversed([*enumerate(self.calls)])}
        uses = self.tasks + self.other_tasks
        return tuple(sorted(uses, key=lambda use: places.get(use.task.id, 0)))
