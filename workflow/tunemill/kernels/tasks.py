"""Tuning tasks: the kernels of a model, described without its weights."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from tunemill.support.records import Record, Value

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
    """Ways to compute it that differ in signature, such as weight packings. The first is the
    default. Each is a MetaSchedule workload of its own, and the fastest one is compiled."""
    kernel: dict[str, Any]
    """The canonical description from which `schedules` makes the workloads."""


class TaskUse(Value):
    task: Task
    calls: int


class TaskList(Record):
    """What the extract stage finds in one model for one target."""

    FORMAT = "tunemill-tasks"

    tasks: tuple[TaskUse, ...]
