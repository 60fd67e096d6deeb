"""The child process with a time limit, as the supervisor, tuning and the benchmark all use it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class WorkerError(Exception):
    """The worker gave no answer. The message can follow the process's name in a sentence."""

    def __init__(self, exit_code: int | None) -> None:
        super().__init__("timed out" if exit_code is None else _describe_exit(exit_code))
        self.exit_code = exit_code
        """None if it ran out of time."""


class Worker:
    """A forked process that runs `main` on its end of a pipe, and dies with its parent."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, childs_end = context.Pipe()
        self.process = context.Process(target=_start, args=(main, childs_end, os.getpid()))
        self.process.start()
        childs_end.close()
        self.timeout: float | None = None
        self._sent_at = 0.0

    def call(self, timeout: float | None, method: str, *arguments: Any) -> Any:
        self.send(timeout, method, *arguments)
        return self.receive()

    def send(self, timeout: float | None, method: str, *arguments: Any) -> None:
        """Ask a child that runs `serve` to call a method, and to answer within `timeout`."""
        self.timeout, self._sent_at = timeout, time.monotonic()
        with contextlib.suppress(OSError):  # `receive` says how the child died
            self.connection.send((method, arguments))

    def seconds_left(self) -> float | None:
        if self.timeout is None:
            return None
        return max(0.0, self._sent_at + self.timeout - time.monotonic())

    def receive(self) -> Any:
        """The answer, which is raised if it is an exception. Without one, the worker is stopped."""
        try:
            # A dead child's own children may keep the pipe open.
            if not self.connection.poll(self.seconds_left() if self.process.is_alive() else 0):
                raise WorkerError(self.stop())
            answer = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            raise WorkerError(self.stop()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> int | None:
        """Returns the exit code if the child had already ended."""
        exit_code = self.process.exitcode
        self.process.kill()
        self.process.join()
        self.connection.close()
        return exit_code


def serve(
    connection: Connection,
    make_server: Callable[[], object],
    translate: Callable[[Exception], Exception],
) -> None:
    """In the child: call a server's methods as asked. `translate` gives the error to send back."""
    server = None
    while True:
        method, arguments = connection.recv()
        try:
            server = server or make_server()
            answer = getattr(server, method)(*arguments)
        except Exception as error:
            answer = translate(error)
        connection.send(answer)


def adopt_orphans() -> None:
    """Descendants whose parents die become this process's children, so that it can end them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def ending_with_this_process(command: Sequence[str]) -> list[str]:
    """The command behind this module, since `preexec_fn` is not safe in a process with threads."""
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def _start(main: Callable[[Connection], None], connection: Connection, parent: int) -> None:
    _end_with(parent)
    main(connection)


def _end_with(parent: int) -> None:
    # Linux does the killing, since a frozen or hung child cannot notice that its parent has died.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", as when memory runs out" if -code == signal.SIGKILL else ""
    return f"crashed with {name}{hint}"


if __name__ == "__main__":
    _end_with(int(sys.argv[1]))
    os.execv(sys.argv[2], sys.argv[2:])
