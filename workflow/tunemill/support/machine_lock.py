"""Who may use this machine when: any number of jobs at work, or one measurement."""

import ctypes
import fcntl
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunemill.errors import TunemillError

# Not the temporary folder of the environment: schedulers give each job its own.
DEFAULT_LOCK_FOLDER = Path("/tmp")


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
