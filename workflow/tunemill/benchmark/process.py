"""Where a runner's session lives: in a process of its own, or in this one."""

import gc
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any

from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.benchmark.session import RunnerSession, as_model_error
from tunemill.errors import AccuracyWarning, ModelError
from tunemill.support.machine import child_environment
from tunemill.support.processes import Worker, WorkerError, serve


class PythonProcess(Worker):
    """A new Python process, which is frozen between requests: idle thread pools spin, and would
    slow the runner whose turn it is. Every fault, a crash or a hang too, is a `ModelError`."""

    def __init__(
        self, module: str, first_message: Any, threads: int, cpus: set[int] | None = None
    ) -> None:
        def start_python(connection: Connection) -> None:
            if cpus:
                os.sched_setaffinity(0, cpus)
            # A frozen process is hung up on when the shell that started the run exits.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            pipe = connection.fileno()
            os.set_inheritable(pipe, True)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            # -P: a file in the working folder must not hide a library. -u: a kill loses no output.
            command = [sys.executable, "-P", "-u", "-m", module, str(pipe)]
            os.execve(sys.executable, command, child_environment(threads))

        super().__init__(start_python)
        self.connection.send(first_message)

    def send(self, timeout: float | None, method: str, *arguments: Any) -> None:
        self._signal(signal.SIGCONT)
        super().send(timeout, method, *arguments)

    def receive(self) -> Any:
        try:
            return super().receive()
        except WorkerError as error:
            if error.exit_code is not None:
                raise ModelError("fail_run", f"the process that ran it {error}") from None
            late = f"no answer in {(self.timeout or 0) / 60:g} minutes"
            raise ModelError("timeout", f"{late}; raise benchmark.runner_minutes") from None
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)


class RunnerProcess(PythonProcess):
    def __init__(self, spec: RunnerSpec) -> None:
        super().__init__(__name__, spec, spec.target.threads)


class InProcess:
    """The same interface without a process or a time limit, for a session with no thread pool."""

    def __init__(self, session: RunnerSession) -> None:
        self._session = session

    def send(self, timeout: float | None, method: str, *arguments: Any) -> None:
        self._request = method, arguments

    def receive(self) -> Any:
        method, arguments = self._request
        try:
            return getattr(self._session, method)(*arguments)
        except Exception as error:
            raise as_model_error(error) from error

    def stop(self) -> None:
        del self._session


if __name__ == "__main__":
    # At the default of 700, collecting garbage takes a fifth of the time of importing torch.
    gc.set_threshold(50_000)
    # The warning says that a bundle is unchecked, and this process is about to check it.
    warnings.simplefilter("ignore", AccuracyWarning)
    parent = Connection(int(sys.argv[1]))
    session = RunnerSession(parent.recv())
    serve(parent, lambda: session, as_model_error)
