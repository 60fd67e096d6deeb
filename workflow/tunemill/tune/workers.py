"""Long-lived child processes, so that a candidate that crashes or hangs costs only itself.

Workers are forked from a parent that has already imported TVM: starting one, or replacing a dead
one, takes milliseconds.
"""

import faulthandler
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from tunemill.database.history import TrialStatus
from tunemill.errors import TunemillError
from tunemill.support.processes import describe_exit
from tunemill.support.text import one_line

_forking = multiprocessing.get_context("fork")


class CandidateError(Exception):
    """A fault of the kernel in hand, as opposed to a `TunemillError` of the machine."""

    def __init__(self, status: TrialStatus, message: str, waited: float | None = None) -> None:
        super().__init__(status, message, waited)
        self.status: TrialStatus = status
        self.message = one_line(message, 300)
        self.waited = waited
        """For a timeout, the limit that ran out."""


class Worker:
    """Calls methods of an object that lives in a child process, which starts when first needed."""

    def __init__(self, make_server: Callable[[], object], error_status: TrialStatus) -> None:
        self._make_server = make_server
        self._error_status = error_status
        self._child: tuple[BaseProcess, Connection] | None = None
        self._timeout: float | None = None
        self._sent_at = 0.0

    @property
    def connection(self) -> Connection:
        if self._child is None:
            ours, theirs = _forking.Pipe()
            arguments = (theirs, self._make_server, self._error_status)
            process = _forking.Process(target=_child_main, args=arguments)
            process.start()
            theirs.close()
            self._child = process, ours
        return self._child[1]

    def call(self, timeout: float | None, method: str, *arguments: Any) -> Any:
        self.send(timeout, method, *arguments)
        return self.receive()

    def send(self, timeout: float | None, method: str, *arguments: Any) -> None:
        if self._child is not None and not self._child[0].is_alive():
            self.stop()
        self.connection.send((method, arguments))
        self._timeout, self._sent_at = timeout, time.monotonic()

    def seconds_left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(0.0, self._sent_at + self._timeout - time.monotonic())

    def receive(self) -> Any:
        if not self.connection.poll(self.seconds_left()):
            self.stop()
            message = f"no answer within {self._timeout:.3g} s"
            raise CandidateError("timeout", message, waited=self._timeout)
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            raise CandidateError("crash", f"the worker {describe_exit(self.stop() or 0)}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> int | None:
        if self._child is None:
            return None
        (process, connection), self._child = self._child, None
        process.kill()
        process.join()
        connection.close()
        return process.exitcode


class Pool:
    """Workers that run calls side by side. A call's future is done once `finish` returns."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers = workers
        self._busy: dict[Worker, Future[Any]] = {}

    def submit(self, timeout: float, method: str, *arguments: Any) -> Future[Any]:
        while len(self._busy) == len(self._workers):
            self._collect()
        worker = next(each for each in self._workers if each not in self._busy)
        worker.send(timeout, method, *arguments)
        self._busy[worker] = Future()
        return self._busy[worker]

    def finish(self) -> None:
        while self._busy:
            self._collect()

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _collect(self) -> None:
        soonest = min(worker.seconds_left() or 0.0 for worker in self._busy)
        ready = wait([worker.connection for worker in self._busy], soonest)
        for worker in list(self._busy):
            if worker.connection in ready or worker.seconds_left() == 0:
                future = self._busy.pop(worker)
                try:
                    future.set_result(worker.receive())
                except CandidateError as error:
                    future.set_exception(error)


def _child_main(
    connection: Connection, make_server: Callable[[], object], error_status: TrialStatus
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()  # a crash here is a trial's result, which the parent reports
    # TVM keeps a pool per calling thread, and one inherited through a fork has lost its threads.
    # This also leaves the main thread free to end a hung kernel when the parent is killed.
    arguments = (connection, make_server, error_status)
    threading.Thread(target=_serve, args=arguments, daemon=True).start()
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


def _serve(
    connection: Connection, make_server: Callable[[], object], error_status: TrialStatus
) -> None:
    server = None
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            server = server or make_server()
            answer = getattr(server, method)(*arguments)
        except CandidateError as error:
            answer = error
        except TunemillError as error:
            answer = TunemillError(str(error))
        except Exception as error:  # whatever a kernel raises is that trial's result
            answer = CandidateError(error_status, f"{type(error).__name__}: {error}")
        connection.send(answer)
