"""A session in a process of its own, which is frozen whenever it is not being asked something.

Idle thread pools spin, so runtimes that share a process, or merely a moment, slow each other.
"""

import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tunemill.benchmark.runners import find_runner
from tunemill.benchmark.runners.base import Job
from tunemill.benchmark.session import RunnerSession, failed
from tunemill.errors import AccuracyWarning, ModelError
from tunemill.support.machine import thread_environment
from tunemill.support.processes import describe_exit, die_with_parent


class RunnerProcess:
    """A worker in a bench. A crash or a hang of the child is a `ModelError` too."""

    def __init__(self, job: Job, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._deadline = 0.0
        self._connection, childs_end = Pipe()
        # -P keeps a user's file named like a library, in the working folder, from being imported.
        command = [sys.executable, "-P", "-m", __name__, str(childs_end.fileno())]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[childs_end.fileno()],
            env=os.environ | thread_environment(job.target.threads),
        )
        childs_end.close()
        self._connection.send(job)

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._deadline = time.monotonic() + self._step_seconds
        try:
            self._connection.send((function, arguments))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        if not self._connection.poll(max(self._deadline - time.monotonic(), 0)):
            self.close()
            raise ModelError(
                "timeout",
                f"no answer in {self._step_seconds / 60:g} minutes; raise benchmark.runner_minutes",
            )
        try:
            failure, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        self._process.send_signal(signal.SIGSTOP)
        if failure is not None:
            raise ModelError(failure.status, failure.reason)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _death(self) -> ModelError:
        ending = describe_exit(self._process.wait())
        return ModelError("fail_run", f"the process that ran it {ending}")


def _serve(connection: Connection) -> None:
    die_with_parent()
    # This process is the check that the warning would ask for.
    warnings.simplefilter("ignore", AccuracyWarning)
    job: Job = connection.recv()
    session = RunnerSession(job, lambda job: find_runner(job.runner)(job))
    while True:
        function, arguments = connection.recv()
        try:
            failure, answer = None, function(session, *arguments)
        except Exception as error:
            failure, answer = failed(job.runner, error, "fail_run"), None
        sys.stdout.flush()
        connection.send((failure, answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
