"""Several runners on one model: who is still in, and what each has measured."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from tunemill.benchmark import statistics
from tunemill.benchmark.contender import TIMED_STATUSES, Contender, failed
from tunemill.benchmark.measurement import Ratio, RunnerResult
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.errors import ModelError, Status
from tunemill.timing.rotation import plan_rounds, rotate

_ITSELF = Ratio(value=1, low=1, high=1, p_value=1)


class Seat(Protocol):
    """Where a contender runs `function(contender, *arguments)`. A fault is a `ModelError`."""

    def send(self, function: Callable[..., Any], *arguments: Any) -> None: ...
    def receive(self) -> Any: ...
    def close(self) -> None: ...


class InProcess:
    """A seat for a contender whose work happens elsewhere anyway, as on a remote device."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender

    def send(self, function: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._answer = function(self._contender, *arguments)
        except Exception as error:
            failure = failed(self._contender.job.runner, error, "fail_run")
            raise ModelError(failure.status, str(failure.reason)) from error

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        del self._contender


class Contest:
    def __init__(self, settings: BenchmarkConfig) -> None:
        self.settings = settings
        self.results: dict[str, RunnerResult] = {}
        self.seats: dict[str, Seat] = {}
        self.notes: list[str] = []

    def withdraw(self, runner: str, status: Status, reason: str) -> None:
        self._leave(RunnerResult(runner=runner, status=status, reason=reason))

    def check(self, out: Path) -> None:
        """All prepare at once. Those that fail or answer wrongly leave."""
        for runner in list(self.seats):
            self._guarded(
                runner, lambda seat: seat.send(Contender.prepare, self.settings.metric, out)
            )
        for runner in list(self.seats):
            if result := self._guarded(runner, lambda seat: seat.receive()):
                self.results[runner] = result
                if result.status not in TIMED_STATUSES:
                    self._leave(result)

    def time(self, after_block: Callable[[str, int], None] = lambda runner, count: None) -> None:
        latency_ms = {}
        for runner in list(self.seats):
            if answer := self.ask(runner, Contender.warm_up, self.settings.warmup):
                self.results[runner], latency_ms[runner] = answer
        if not latency_ms:
            return

        def time_block(runner: str, count: int) -> list[float] | None:
            times = self.ask(runner, Contender.block, count)
            after_block(runner, count)
            return times

        for runner, blocks in rotate(plan_rounds(latency_ms, self.settings), time_block).items():
            if runner in self.seats:
                timed = {"blocks": tuple(map(tuple, blocks))}
                self.results[runner] = self.results[runner].model_copy(update=timed)

    def ask(self, runner: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or None if the runner has left or fails now."""
        if runner not in self.seats:
            return None
        return self._guarded(runner, lambda seat: _exchange(seat, function, *arguments))

    def ask_aside(self, figure: str, function: Callable[..., Any]) -> Any:
        """Ask the tuned model for a figure whose loss leaves its row true."""
        if "tvm" not in self.seats:
            return None
        try:
            return _exchange(self.seats["tvm"], function)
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
        while self.seats:
            self.seats.popitem()[1].close()

    def _guarded(self, runner: str, action: Callable[[Seat], Any]) -> Any:
        try:
            return action(self.seats[runner])
        except ModelError as error:
            self.withdraw(runner, error.status, str(error))
            return None

    def _leave(self, result: RunnerResult) -> None:
        print(f"{result.runner}: {result.status}: {result.reason}", flush=True)
        self.results[result.runner] = result
        if seat := self.seats.pop(result.runner, None):
            seat.close()


def _exchange(seat: Seat, function: Callable[..., Any], *arguments: Any) -> Any:
    seat.send(function, *arguments)
    return seat.receive()
