"""Tuning's child processes, so that a candidate that crashes or hangs costs only itself.

They are forked from a parent that has already imported TVM, so replacing one takes milliseconds.
"""

import faulthandler
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tunemill.database.history import TrialStatus
from tunemill.errors import TunemillError
from tunemill.support.processes import Worker, WorkerError, serve
from tunemill.support.text import one_line


class CandidateError(Exception):
    """A fault of one candidate. A fault of the machine is a `TunemillError`."""

    def __init__(self, status: TrialStatus, message: str, waited: float | None = None) -> None:
        super().__init__(status, message, waited)
        self.status: TrialStatus = status
        self.message = one_line(message, 300)
        self.waited = waited
        """For a timeout, the limit that ran out."""


class TuningWorker(Worker):
    """Serves a builder or a timer. `error_status` is for the exceptions that a kernel raises."""

    def __init__(self, make_server: Callable[[], object], error_status: TrialStatus) -> None:
        def translate(error: Exception) -> Exception:
            if isinstance(error, CandidateError):
                return error
            if isinstance(error, TunemillError):
                return TunemillError(str(error))
            return CandidateError(error_status, f"{type(error).__name__}: {error}")

        def main(connection: Connection) -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            faulthandler.disable()  # a crash here is a trial's result, which the parent reports
            # TVM keeps a thread pool for each calling thread, and the fork has lost the threads
            # of this one's. A new thread gets a new pool.
            thread = threading.Thread(target=serve, args=(connection, make_server, translate))
            thread.start()
            thread.join()

        super().__init__(main)

    def receive(self) -> Any:
        try:
            return super().receive()
        except WorkerError as error:
            if error.exit_code is not None:
                raise CandidateError("crash", f"the worker {error}") from None
            message = f"no answer within {self.timeout:.3g} s"
            raise CandidateError("timeout", message, waited=self.timeout) from None
