"""One runner's side of a benchmark: build its settings, check them, keep the fastest, time it."""

import gc
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tunemill.accuracy import gate
from tunemill.benchmark.check import check
from tunemill.benchmark.kernels.in_model import Profiler
from tunemill.benchmark.measurement import KernelTime, RunnerResult
from tunemill.benchmark.runners.base import Engine, Job, Settings
from tunemill.benchmark.share import tvm_share
from tunemill.errors import ModelError, Status, TunemillError
from tunemill.export.exported import Exported
from tunemill.support.text import one_line

TIMED_STATUSES: tuple[Status, ...] = ("pass", "unchecked")

_CHOICE_ROUNDS = 4
_CHOICE_BLOCK_MS = 60
# A call this long makes its own cache warm, so an untimed one before it would only cost time.
_LONG_CALL_MS = 500
_REWARM_MS = 5


@dataclass
class _Candidate:
    engine: Engine
    call: Callable[[], Any]
    result: RunnerResult
    latency_ms: float = 0.0

    def block(self, count: int) -> list[float]:
        """Timed calls, after untimed ones that bring back the caches and the thread pool."""
        if self.latency_ms < _LONG_CALL_MS:
            self.engine.time(self.call, self.calls_in(_REWARM_MS))
        return self.engine.time(self.call, count)

    def quick_median(self) -> float:
        return statistics.median(self.block(self.calls_in(_CHOICE_BLOCK_MS)))

    def calls_in(self, milliseconds: float) -> int:
        return min(max(int(milliseconds / self.latency_ms), 1), 100)


class RunnerSession:
    def __init__(self, job: Job, find_settings: Callable[[Job], Settings]) -> None:
        self.job = job
        self._find_settings = find_settings
        self._candidates: list[_Candidate] = []
        self._peaks: list[float] = []

    def prepare(self, metric: gate.Metric, out: Path) -> RunnerResult:
        """Build and check every setting. The result is a right one's, else the first failure."""
        try:
            settings = self._find_settings(self.job)
        except Exception as error:
            return failed(self.job.runner, error, "fail_build")
        exported = Exported(self.job.export)
        results = [
            self._check(name, build, exported, metric, out) for name, build in settings.items()
        ]
        gc.collect()
        return self._candidates[0].result if self._candidates else results[0]

    def warm_up(self, calls: int) -> tuple[RunnerResult, float]:
        """Keep the fastest setting. Returns its result and a first estimate of its latency."""
        for candidate in self._candidates:
            if calls:
                candidate.engine.time(candidate.call, calls)
            candidate.latency_ms = candidate.engine.time(candidate.call, 1)[0]
        if len(self._candidates) > 1:
            self._candidates = [self._fastest()]
            gc.collect()
        [chosen] = self._candidates
        chosen.latency_ms = chosen.quick_median()
        return chosen.result, chosen.latency_ms

    def block(self, count: int) -> list[float]:
        return self._candidates[0].block(count)

    # The rest of the requests are for a session that runs a bundle.

    def sample_kernels(self, inferences: int) -> None:
        # A GPU's launches return at once, so the hook would time nothing.
        if not self.job.on_gpu:
            self._profiler.sample(inferences)

    def kernel_times(self) -> list[KernelTime]:
        if not self.job.on_gpu and (times := self._profiler.times()) is not None:
            return times
        from tunemill.benchmark.device import Device
        from tunemill.benchmark.kernels.alone import time_bundle

        return time_bundle(self.bundle, Device(self.job.target), self.shapes)

    def tvm_share(self) -> float:
        inputs = Exported(self.job.export).arrays()[0].inputs
        return tvm_share(self.bundle, inputs, self.job.target.threads)

    def wrong_operator(self) -> str | None:
        from tunemill.importer.stage import find_wrong_operator

        return find_wrong_operator(self.job.whole_export or self.job.export)

    def peak_gflops(self) -> float | None:
        """The highest of all calls so far: one alone may fall into a slow spell of the machine."""
        from tunemill.timing.peak import measure_peak

        if self.job.target.cpu:
            self._peaks.append(measure_peak(self.job.target))
        return max(self._peaks, default=None)

    @property
    def bundle(self) -> Path:
        assert self.job.bundle is not None
        return self.job.bundle

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return Exported(self.job.export).info.signature.input_shapes({})

    @cached_property
    def _profiler(self) -> Profiler:
        inputs = Exported(self.job.export).arrays()[0].inputs
        return Profiler(self.bundle, inputs, self.job.target.threads)

    def _check(
        self,
        name: str,
        build: Callable[[], Engine],
        exported: Exported,
        metric: gate.Metric,
        out: Path,
    ) -> RunnerResult:
        runner = self.job.runner
        try:
            engine = build()
        except Exception as error:
            return failed(runner, error, "fail_build")
        tensors = out / f"{runner}-{name.replace(' ', '-')}.safetensors"
        try:
            verdict = check(engine.run, exported, metric, save_to=tensors)
            if self.job.bundle and self.job.whole_export and verdict.status in TIMED_STATUSES:
                # A bundle that is wrong at any size is wrong, whatever it answers at this one.
                whole = Exported(self.job.whole_export)
                elsewhere = check(engine.run, whole, metric, save_to=tensors)
                verdict = elsewhere if elsewhere.status == "fail_accuracy" else verdict
        except Exception as error:
            return failed(runner, error, "fail_run")
        result = RunnerResult(
            runner=runner,
            status=verdict.status,
            reason=verdict.reason,
            setting=name,
            max_error=verdict.max_error,
            cosine=verdict.cosine,
        )
        print(f"{runner}, {name}: {verdict.reason or verdict.status}", flush=True)
        if verdict.status in TIMED_STATUSES:
            call = engine.bind(exported.arrays()[0].inputs)
            self._candidates.append(_Candidate(engine, call, result))
        return result

    def _fastest(self) -> _Candidate:
        medians: list[list[float]] = [[] for _ in self._candidates]
        for _ in range(_CHOICE_ROUNDS):
            for candidate, found in zip(self._candidates, medians, strict=True):
                _wait_for_idle_threads()
                found.append(candidate.quick_median())
        # Noise only adds time, so a setting's best block says most about it.
        best = [min(found) for found in medians]
        for candidate, latency in zip(self._candidates, best, strict=True):
            print(f"{self.job.runner}, {candidate.result.setting}: {latency:.4g} ms", flush=True)
        return self._candidates[best.index(min(best))]


def _wait_for_idle_threads() -> None:
    """A pool spins for a while after a call, and would slow another setting in this process."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def failed(runner: str, error: Exception, status: Status) -> RunnerResult:
    """The row for an exception. The traceback goes to the log."""
    if isinstance(error, ModelError):
        status = error.status
    if status != "skipped":
        traceback.print_exception(error)
    reason = str(error) if isinstance(error, TunemillError) else f"{type(error).__name__}: {error}"
    return RunnerResult(runner=runner, status=status, reason=one_line(reason))
