"""A job's workers: builders that run side by side, and one timer that runs alone."""

import functools
import itertools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tunemill.config.target import RpcConfig
from tunemill.config.tuning import TuningConfig
from tunemill.errors import TunemillError
from tunemill.targets.target import Target
from tunemill.timing import rpc
from tunemill.tune.builder import Builder, BuiltKernel
from tunemill.tune.plan import PlannedTask
from tunemill.tune.timer import Timer
from tunemill.tune.workers import CandidateError, Pool, Worker


class WorkerPool:
    def __init__(
        self,
        tasks: Sequence[PlannedTask],
        target: Target,
        settings: TuningConfig,
        remote: RpcConfig | None,
        builders: int,
        scratch: Path,
    ) -> None:
        planned = {each.task.id: each for each in tasks}
        kernels = {each.task.id: each.task for each in tasks}
        is_remote = remote is not None
        builder = functools.partial(Builder, kernels, target, settings.seed, is_remote, scratch)
        timer = functools.partial(Timer, planned, target, settings, remote, scratch)
        self._builders = Pool([Worker(builder, "fail_build") for _ in range(builders)])
        self._timer = Worker(timer, "fail_run")
        self._target = target
        self._remote = remote
        self._names = itertools.count()
        self._session_ends = -math.inf
        self._patience = rpc.FIRST_CONTACT_SECONDS
        self.seconds_waited = 0.0
        """The time spent waiting for a remote device."""

    def check_device(self) -> None:
        if not self.time(None, "has_device"):
            raise TunemillError(
                f"there is no {self._target.tvm['kind']} device to time target "
                f"{self._target.name} on; tune where there is one, set `rpc`, or set `trials: 0`"
            )

    def build(self, timeout: float, task_id: str, variant: str, trace: Any) -> Future[BuiltKernel]:
        name = f"kernel{next(self._names)}"
        return self._builders.submit(timeout, "build", task_id, variant, trace, name)

    def run_reference(self, timeout: float, task_id: str) -> Future[None]:
        return self._builders.submit(timeout, "reference", task_id)

    def finish_building(self) -> None:
        self._builders.finish()

    def time(self, timeout: float | None, method: str, *arguments: Any) -> Any:
        """Call the timer. A kernel is blamed for a failure only if it fails in a new process too:
        an earlier one may have spoilt the memory, or the device's server may have restarted."""
        try:
            return self._call_timer(timeout, method, arguments)
        except CandidateError as error:
            if error.status == "timeout":
                raise
        return self._call_timer(timeout, method, arguments)

    def close(self) -> None:
        self._builders.stop()
        self._timer.stop()

    def _call_timer(self, timeout: float | None, method: str, arguments: tuple[Any, ...]) -> Any:
        self._renew_session()
        try:
            return self._timer.call(timeout, method, *arguments)
        except CandidateError:
            self._timer.stop()
            self._session_ends = -math.inf
            raise

    def _renew_session(self) -> None:
        """Start each call with at least half a session left, in a process that holds no other."""
        if self._remote is None:
            return
        started = time.monotonic()
        if self._session_ends - started > self._remote.session_seconds / 2:
            return
        self._timer.stop()
        try:
            self._timer.call(None, "connect", self._patience)
        except CandidateError as error:
            raise TunemillError(
                f"cannot open a session on {self._remote.key!r} ({error.message}); "
                "check that the server runs this version of TVM"
            ) from None
        self._patience = rpc.RESTART_SECONDS
        self._session_ends = time.monotonic() + self._remote.session_seconds
        self.seconds_waited += time.monotonic() - started
