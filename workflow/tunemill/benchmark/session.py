"""One runner's side of a benchmark: build its settings, check them, keep the fastest, time it."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tunemill.accuracy.gate import Metric, Verdict
from tunemill.benchmark.calls import TIMED_STATUSES, quick_median, timed_block
from tunemill.benchmark.check import check, with_other_sizes
from tunemill.benchmark.kernels.in_model import Profiler, tvm_share
from tunemill.benchmark.measurement import KernelTime, RunnerResult
from tunemill.benchmark.precision import own_precision
from tunemill.benchmark.python_process import as_model_error
from tunemill.benchmark.runners import reduced_settings_of, settings_of
from tunemill.benchmark.runners.base import MEGABYTE, Engine, RunnerSpec, SavedEngine, Settings
from tunemill.benchmark.serving.answers import checked_cases, relative_error
from tunemill.benchmark.serving.deployment import Deployment
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.config.quality import Precision
from tunemill.errors import Status
from tunemill.examples.quality import measure_quality
from tunemill.export.exported import Exported
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.support.text import one_line
from tunemill.timing.rotation import rotate

if TYPE_CHECKING:
    from tunemill.timing.device import RemoteDevice

_CHOICE_ROUNDS = 4
# The peak is measured several times in a benchmark, so each measurement can be short.
_PEAK_CALLS = 8


@dataclass(eq=False)
class _CheckedSetting:
    engine: Engine
    inputs: tuple[Any, ...]
    result: RunnerResult
    latency_ms: float = 0.0

    @cached_property
    def call(self) -> Callable[[], Any]:
        return self.engine.bind(self.inputs)

    def time_loading(self) -> None:
        if isinstance(self.engine, SavedEngine):
            vars(self).pop("call", None)  # it would keep the loaded model alive
            load_ms = self.engine.reload(self.inputs)
            self.result = self.result.model_copy(update={"load_ms": load_ms})

    def block(self, count: int) -> list[float]:
        return timed_block(partial(self.engine.time, self.call), self.latency_ms, count)

    def quick_median(self) -> float:
        return quick_median(partial(self.engine.time, self.call), self.latency_ms)


class RunnerSession:
    """Modules that import TVM are imported only where needed, since most runners never do."""

    def __init__(self, spec: RunnerSpec, remote: "RemoteDevice | None" = None) -> None:
        self.spec, self._remote = spec, remote
        self._settings: list[_CheckedSetting] = []
        self._peaks: dict[str, float] = {}

    def prepare(self, metric: Metric, out: Path) -> RunnerResult:
        """Build and check every setting. Returns the result of a right one, else of the first.

        A peer falls back on the model's own type only if no setting below it is right.
        """
        try:
            rejected = tuple(self._check_reduced(metric))
            settings = {} if self._settings else self._find_settings()
        except Exception as error:
            return self._failed(error, "fail_build")
        results = [self._check(name, build, metric, out) for name, build in settings.items()]
        for setting in self._settings:
            setting.result = setting.result.model_copy(update={"rejected": rejected})
        gc.collect()
        return self._settings[0].result if self._settings else results[0]

    def warm_up(self, calls: int) -> tuple[RunnerResult, float]:
        """Keep the fastest setting. Returns its result and a first estimate of its latency."""
        for setting in self._settings:
            setting.time_loading()
            if calls:
                setting.engine.time(setting.call, calls)
            setting.latency_ms = setting.engine.time(setting.call, 1)[0]
        if len(self._settings) > 1:
            self._settings = [self._fastest()]
            gc.collect()
        [chosen] = self._settings
        chosen.latency_ms = chosen.quick_median()
        return chosen.result, chosen.latency_ms

    def block(self, count: int) -> list[float]:
        return self._settings[0].block(count)

    def deploy(self, callers: int) -> tuple[Deployment, list[float]]:
        """The chosen setting for a server, and its errors on the cases that the server will get."""
        engine, cases = self._settings[0].engine, checked_cases(self.spec.exported, callers)
        errors = [relative_error(engine.run(case.inputs), case) for case in cases]
        return engine.deploy(self.spec), errors

    # The requests below are only for a session that runs a bundle.

    def sample_kernels(self, inferences: int) -> None:
        if self._profiler:
            self._profiler.sample(inferences)

    def kernel_times(self) -> list[KernelTime]:
        if self._profiler and (times := self._profiler.times()) is not None:
            return times
        from tunemill.benchmark.kernels.alone import bundle_kernels, time_alone
        from tunemill.timing.device import Device

        device = self._remote or Device(self.spec.target)
        kernels = bundle_kernels(self.spec.bundle_folder, [x.shape for x in self.spec.inputs])
        return [time_alone(kernel, device) for kernel in kernels]

    def tvm_share(self) -> float:
        return tvm_share(self.spec.bundle_folder, self.spec.inputs, self.spec.target.threads)

    def wrong_operator(self) -> str | None:
        from tunemill.importer.stage import find_wrong_operator

        return find_wrong_operator(self.spec.whole_export or self.spec.export)

    def peaks(self) -> dict[str, float]:
        """For float32 and each lower type of a kernel, the highest GFLOP/s so far, since one
        measurement may fall into a slow spell of the machine."""
        import_tvm_without_torch()
        from tunemill.timing.peak import measure_peak

        if self.spec.target.cpu is None:
            return {}
        kernels = KernelList.read(self.spec.bundle_folder / KERNELS_FILE).kernels
        used = {"float32", *(kernel.precision for kernel in kernels)}
        for precision in (each for each in get_args(Precision) if each in used):
            peak = measure_peak(self.spec.target, _PEAK_CALLS, precision=precision)
            self._peaks[precision] = max(peak, self._peaks.get(precision, 0))
        return dict(self._peaks)

    @cached_property
    def _profiler(self) -> Profiler | None:
        # A GPU's launches return at once, so the hook would time nothing.
        if self._remote or self.spec.on_gpu:
            return None
        return Profiler(self.spec.bundle_folder, self.spec.inputs, self.spec.target.threads)

    def _find_settings(self) -> Settings:
        if self._remote is None:
            return settings_of(self.spec)
        from tunemill.benchmark.runners import remote

        return remote.settings(self.spec, self._remote)

    def _check_reduced(self, metric: Metric) -> Iterator[str]:
        """Keep the first right setting of each series. Yields why the others are not used."""
        for series in reduced_settings_of(self.spec):
            for name, build in series.items():
                result = self._check(name, build, metric, out=None)
                if result.status in TIMED_STATUSES:
                    break
                yield one_line(f"{name}: {result.reason}")

    def _check(
        self, name: str, build: Callable[[], Engine], metric: Metric, out: Path | None
    ) -> RunnerResult:
        spec, inputs = self.spec, self.spec.inputs
        try:
            engine = build()
        except Exception as error:
            return self._failed(error, "fail_build")
        tensors = out and out / f"{spec.runner}-{name.replace(' ', '-')}.safetensors"
        try:
            memory = engine.memory_bytes(inputs) if isinstance(engine, SavedEngine) else None
            verdict = self._judge(engine, metric, tensors)
        except Exception as error:
            return self._failed(error, "fail_run")
        result = RunnerResult(
            runner=spec.runner,
            setting=name,
            precision=engine.precision or own_precision(spec.exported.info.signature),
            size_mb=engine.size_bytes and engine.size_bytes / MEGABYTE,
            memory_mb=memory and memory / MEGABYTE,
            **vars(verdict),
        )
        print(f"{spec.runner}, {name}: {verdict.reason or verdict.status}", flush=True)
        if verdict.status in TIMED_STATUSES:
            self._settings.append(_CheckedSetting(engine, inputs, result))
        return result

    def _judge(self, engine: Engine, metric: Metric, tensors: Path | None) -> Verdict:
        spec, examples, quality = self.spec, self.spec.examples, self.spec.quality
        reduced = engine.precision is not None and spec.precision != "float32"
        # The calibrate stage has held a bundle to the same. A user's metric has its own examples.
        if reduced and spec.bundle is None and quality and not quality.function:
            kept = measure_quality(engine.run, spec.fitted_examples, "calibration", quality)
            if not kept >= quality.keep:
                reason = f"its quality on the calibration examples is {kept:.7g}"
                return Verdict("fail_accuracy", f"{reason}, below {quality.keep:g}")
        options = metric, tensors, examples, quality, reduced
        verdict = check(engine.run, spec.exported, *options)
        if spec.bundle and (whole := spec.whole_export):
            return with_other_sizes(verdict, lambda: check(engine.run, Exported(whole), *options))
        return verdict

    def _failed(self, error: Exception, status: Status) -> RunnerResult:
        fault = as_model_error(error, status)
        return RunnerResult(runner=self.spec.runner, status=fault.status, reason=str(fault))

    def _fastest(self) -> _CheckedSetting:
        def take_turn(setting: _CheckedSetting, _: int) -> float:
            _wait_for_idle_threads()
            return setting.quick_median()

        # Noise only adds time, so settings are compared by their best blocks.
        medians = rotate(self._settings, _CHOICE_ROUNDS, take_turn)
        for setting, found in medians.items():
            print(f"{self.spec.runner}, {setting.result.setting}: {min(found):.4g} ms", flush=True)
        return min(medians, key=lambda setting: min(medians[setting]))


def _wait_for_idle_threads() -> None:
    """A pool spins for a while after a call, and would slow another setting in this process."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return
