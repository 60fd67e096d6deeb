"""This machine: what it is, how many threads to use, and who may use it when."""

import ctypes
import fcntl
import functools
import hashlib
import mmap
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunemill.errors import TunemillError

# Not the temporary folder of the environment: schedulers give each job its own.
DEFAULT_LOCK_FOLDER = Path("/tmp")

_THREAD_VARIABLES = (
    "TVM_NUM_THREADS",
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)


@functools.cache
def processor_name() -> str:
    """Virtual machines give many processors one name, so the model's number is part of it."""
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first_processor, re.MULTILINE))
    name = " ".join(facts.get("model name", platform.machine()).split())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(facts[key] for key in keys if key in facts)
    return f"{name} ({numbers})" if numbers else name


def machine_name() -> str:
    """Names this machine in paths and tables. It differs between hosts and between processors."""
    host = re.sub(r"[^A-Za-z0-9]+", "-", platform.node().split(".")[0])[:24].strip("-")
    digest = hashlib.sha256(f"{platform.node()} {processor_name()}".encode()).hexdigest()
    return f"{host or 'machine'}-{digest[:6]}"


def physical_cores() -> int:
    """The cores that this process may use, with hardware threads counted once."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)


def thread_environment(threads: int) -> dict[str, str]:
    """The variables that size the thread pools of a process that is yet to start."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def set_threads(threads: int) -> None:
    """Call this before importing TVM or PyTorch: Snakemake sets these to its own budget."""
    os.environ.update(thread_environment(threads))


def keep_blas_serial() -> None:
    """Call this before importing NumPy in a job that computes between its timings. OpenBLAS's
    idle threads spin, and a kernel that shares a core with one takes 4 ms, whatever its size."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


class _Waits(ctypes.Structure):
    _fields_ = (("total", ctypes.c_double), ("since", ctypes.c_double))


class _MachineLock:
    """A readers-writer lock between all processes of a machine. The kernel frees a dead holder's.

    Everyone passes a gate on the way in, and whoever waits for quiet stands in it, so that a
    stream of short jobs cannot keep a measurement waiting for ever.
    """

    def __init__(self) -> None:
        self.folder = DEFAULT_LOCK_FOLDER
        self.mode = fcntl.LOCK_UN
        self.descriptor: int | None = None
        # Shared across a fork, so that a supervisor can leave its child's waits off the clock.
        self.waits = _Waits.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Waits)))

    @contextmanager
    def held(self, mode: int) -> Iterator[None]:
        before = self.mode
        if before in (mode, fcntl.LOCK_EX):
            yield
            return
        self._change(mode)
        try:
            yield
        finally:
            self._change(before)

    def _change(self, mode: int) -> None:
        # Letting go first keeps two holders that both want quiet from waiting for each other.
        if self.descriptor is not None:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
            os.close(self.descriptor)
        self.descriptor, self.mode = None, fcntl.LOCK_UN
        if mode == fcntl.LOCK_UN:
            return
        gate = self._open("tunemill-gate.lock")
        started = self.waits.since = time.monotonic()
        try:
            fcntl.flock(gate, fcntl.LOCK_EX)
            self.descriptor = self._open("tunemill-machine.lock")
            fcntl.flock(self.descriptor, mode)
            self.mode = mode
        finally:
            os.close(gate)
            self.waits.total += time.monotonic() - started
            self.waits.since = 0.0

    def _open(self, name: str) -> int:
        path = self.folder / name
        try:
            # Linux refuses O_CREAT on another user's file in /tmp, and flock needs no write access.
            if path.exists():
                return os.open(path, os.O_RDONLY)
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT)
            os.fchmod(descriptor, 0o644)
        except OSError as error:
            raise TunemillError(
                f"cannot open the lock {path}: {error.strerror}; set lock_dir to a local folder"
            ) from None
        return descriptor


_lock = _MachineLock()


def use_lock_folder(folder: Path) -> None:
    _lock.folder = folder


@contextmanager
def busy_machine() -> Iterator[None]:
    """Work that would disturb a measurement. Any number of processes may do it at once."""
    with _lock.held(fcntl.LOCK_SH):
        yield


@contextmanager
def quiet_machine() -> Iterator[None]:
    """A measurement: no other run on this machine works or times meanwhile.

    It may be nested in `busy_machine`. Take it in a job's main thread; its workers take no locks.
    """
    with _lock.held(fcntl.LOCK_EX):
        yield


def seconds_waited() -> float:
    """How long this process and its forks have waited for the machine, up to now."""
    since = _lock.waits.since
    return _lock.waits.total + (time.monotonic() - since if since else 0.0)
