"""Several runners on one model: who is still in, and what each has measured."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from tunemill.benchmark import statistics
from tunemill.benchmark.measurement import Ratio, RunnerResult
from tunemill.benchmark.session import TIMED_STATUSES, RunnerSession, failed
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.errors import ModelError, Status
from tunemill.timing.rotation import plan_rounds, rotate

_ITSELF = Ratio(value=1, low=1, high=1, p_value=1)


class Worker(Protocol):
    """Where a session runs `function(session, *arguments)`. A fault is a `ModelError`."""

    def send(self, function: Callable[..., Any], *arguments: Any) -> None: ...
    def receive(self) -> Any: ...
    def close(self) -> None: ...


class InProcess:
    """A worker for a session whose work happens elsewhere anyway, as on a remote device."""

    def __init__(self, session: RunnerSession) -> None:
        self._session = session

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._answer = function(self._session, *arguments)
        except Exception as error:
            failure = failed(self._session.job.runner, error, "fail_run")
            raise ModelError(failure.status, str(failure.reason)) from error

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        del self._session


class Benchmark:
    def __init__(self, settings: BenchmarkConfig) -> None:
        self.settings = settings
        self.results: dict[str, RunnerResult] = {}
        self.workers: dict[str, Worker] = {}
        self.notes: list[str] = []

    def withdraw(self, runner: str, status: Status, reason: str) -> None:
        self._leave(RunnerResult(runner=runner, status=status, reason=reason))

    def check(self, out: Path) -> None:
        """All prepare at once. Those that fail or answer wrongly leave."""
        for runner in list(self.workers):
            self._guarded(
                runner, lambda worker: worker.send(RunnerSession.prepare, self.settings.metric, out)
            )
        for runner in list(self.workers):
            if result := self._guarded(runner, lambda worker: worker.receive()):
                self.results[runner] = result
                if result.status not in TIMED_STATUSES:
                    self._leave(result)

    def time(self, after_block: Callable[[str, int], None] = lambda runner, count: None) -> None:
        latency_ms = {}
        for runner in list(self.workers):
            if answer := self.ask(runner, RunnerSession.warm_up, self.settings.warmup):
                self.results[runner], latency_ms[runner] = answer
        if not latency_ms:
            return

        def time_block(runner: str, count: int) -> list[float] | None:
            times = self.ask(runner, RunnerSession.block, count)
            after_block(runner, count)
            return times

        for runner, blocks in rotate(plan_rounds(latency_ms, self.settings), time_block).items():
            if runner in self.workers:
                timed = {"blocks": tuple(map(tuple, blocks))}
                self.results[runner] = self.results[runner].model_copy(update=timed)

    def ask(self, runner: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or None if the runner has left or fails now."""
        if runner not in self.workers:
            return None
        return self._guarded(runner, lambda worker: _exchange(worker, function, *arguments))

    def optional_figure(self, figure: str, function: Callable[..., Any]) -> Any:
        """Ask the tuned model for a figure whose loss leaves its row true."""
        if "tvm" not in self.workers:
            return None
        try:
            return _exchange(self.workers["tvm"], function)
        except ModelError as error:
            self.notes.append(f"The {figure} of a model could not be found: {error}")
            return None

    def rows(self) -> tuple[RunnerResult, ...]:
        """With their ratios, which exist only between runners whose answers are right."""
        right = {name: row.blocks for name, row in self.results.items() if row.status == "pass"}
        rows = []
        for runner in self.settings.runners:
            ratios = {}
            if runner in right and "eager" in right:
                speedup = statistics.ratio(right["eager"], right[runner])
                ratios["speedup"] = _ITSELF if runner == "eager" else speedup
            if runner in right and "tvm" in right and runner != "tvm":
                ratios["tvm_lead"] = statistics.ratio(right[runner], right["tvm"])
            rows.append(self.results[runner].model_copy(update=ratios))
        return tuple(rows)

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def _guarded(self, runner: str, action: Callable[[Worker], Any]) -> Any:
        try:
            return action(self.workers[runner])
        except ModelError as error:
            self.withdraw(runner, error.status, str(error))
            return None

    def _leave(self, result: RunnerResult) -> None:
        print(f"{result.runner}: {result.status}: {result.reason}", flush=True)
        self.results[result.runner] = result
        if worker := self.workers.pop(result.runner, None):
            worker.close()


def _exchange(worker: Worker, function: Callable[..., Any], *arguments: Any) -> Any:
    worker.send(function, *arguments)
    return worker.receive()
