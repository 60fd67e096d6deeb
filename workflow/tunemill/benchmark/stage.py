"""The benchmark stage: every runner's answers are checked, and then the right ones are timed."""

import itertools
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tunemill.benchmark import environment
from tunemill.benchmark.benchmark import Benchmark, InProcess
from tunemill.benchmark.measurement import MEASUREMENT_FILE, KernelTime, Measurement
from tunemill.benchmark.process import RunnerProcess
from tunemill.benchmark.runners.base import Job
from tunemill.benchmark.session import RunnerSession
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.bundle.manifest import MANIFEST_FILE, Manifest
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.target import RpcConfig
from tunemill.export.exported import Exported
from tunemill.support.machine_lock import busy_machine, quiet_machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.support.text import one_line
from tunemill.targets.instructions import why_not_here
from tunemill.targets.target import Target

# Kernels are sampled between the tuned model's blocks, so that both see the same machine.
_BLOCKS_PER_PROFILE = 3
_MOST_PROFILED_CALLS = 4


@dataclass
class _Extras:
    """What is measured besides latencies."""

    threads: int
    kernels: list[KernelTime] = field(default_factory=list)
    tvm_share: float | None = None
    peak_gflops: float | None = None
    notes: list[str] = field(default_factory=list)


def benchmark(
    export: Path,
    bundle: Path,
    untuned: Path | None,
    target: Target,
    settings: BenchmarkConfig,
    rpc: RpcConfig | None,
    out: Path,
) -> None:
    """Write the measurement, and the tensors of any wrong answer, into the folder `out`.

    A model with symbolic dimensions gets a numbered folder there for each sample.
    """
    bundles = {"tvm": bundle, "tvm_untuned": untuned}
    samples = Exported(export).samples
    for index, sample in enumerate(samples):
        _benchmark(sample, export, bundles, target, settings, rpc, out / str(index))
    if not samples:
        _benchmark(export, None, bundles, target, settings, rpc, out)


def _benchmark(
    export: Path,
    whole_export: Path | None,
    bundles: dict[str, Any],
    target: Target,
    settings: BenchmarkConfig,
    rpc: RpcConfig | None,
    out: Path,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch, closing(Benchmark(settings)) as bench:
        common = {
            "export": export,
            "whole_export": whole_export,
            "target": target,
            "scratch": Path(scratch),
        }
        jobs = []
        for runner in settings.runners:
            if runner in bundles and bundles[runner] is None:
                bench.withdraw(runner, "fail_build", "it did not compile; see its compile log")
            else:
                jobs.append(
                    Job.model_validate(common | {"runner": runner, "bundle": bundles.get(runner)})
                )
        if rpc is None:
            extras = _measure_here(bench, jobs, out)
        else:
            extras = _measure_remotely(bench, jobs, rpc, out)
        if bench.results["tvm"].status == "fail_accuracy":
            _look_for_wrong_operator(bench, jobs[0])
    with busy_machine():
        Measurement(
            shape=Exported(export).info.shape,
            threads=extras.threads,
            fallback_ops=Manifest.read(bundles["tvm"] / MANIFEST_FILE).fallback_ops,
            tvm_share=extras.tvm_share,
            revision=Exported(export).info.entry.revision,
            refused_schedules=_refused_schedules(bundles["tvm"]),
            rows=bench.rows(),
            kernels=tuple(extras.kernels),
            peak_gflops=extras.peak_gflops,
            environment=environment.describe(target, settings.runners, remote=rpc is not None),
            notes=(*extras.notes, *bench.notes),
            measured_at=datetime.now(UTC),
        ).write(out / MEASUREMENT_FILE)


def _refused_schedules(bundle: Path) -> tuple[str, ...]:
    kernels = KernelList.read(bundle / KERNELS_FILE).kernels
    return tuple(
        dict.fromkeys(f"{each.name}: {each.fallback}" for each in kernels if each.fallback)
    )


def _measure_here(bench: Benchmark, jobs: list[Job], out: Path) -> _Extras:
    target = jobs[0].target
    extras = _Extras(target.threads, notes=environment.differences_from_tuning(target))
    if obstacle := why_not_here(target):
        for job in jobs:
            bench.withdraw(job.runner, "skipped", f"target {target.name} {obstacle}")
        return extras
    turns = itertools.count()

    def sample_kernels(runner: str, count: int) -> None:
        if runner == "tvm" and next(turns) % _BLOCKS_PER_PROFILE == 0:
            bench.ask("tvm", RunnerSession.sample_kernels, min(count, _MOST_PROFILED_CALLS))
            bench.ask("tvm", RunnerSession.peak_gflops)

    with busy_machine():
        for job in jobs:
            bench.workers[job.runner] = RunnerProcess(job, bench.settings.runner_minutes * 60)
        bench.check(out)
        with quiet_machine():
            bench.time(sample_kernels)
            extras.kernels = bench.optional_figure("kernels", RunnerSession.kernel_times) or []
            extras.peak_gflops = bench.optional_figure("peak", RunnerSession.peak_gflops)
            extras.tvm_share = bench.optional_figure("share in TVM", RunnerSession.tvm_share)
            bench.close()
    return extras


def _look_for_wrong_operator(bench: Benchmark, job: Job) -> None:
    """The import stage checks a sample of the operators. A wrong bundle is worth checking all."""
    with busy_machine():
        bench.workers["tvm"] = RunnerProcess(job, bench.settings.runner_minutes * 60)
        fault = bench.optional_figure("wrong operator", RunnerSession.wrong_operator)
    if fault:
        row = bench.results["tvm"]
        reason = one_line(f"{fault}; {row.reason}")
        bench.results["tvm"] = row.model_copy(update={"reason": reason})


def _measure_remotely(bench: Benchmark, jobs: list[Job], rpc: RpcConfig, out: Path) -> _Extras:
    """A server gives one session at a time, so the runners share one, in this process."""
    # The device may be this very machine, and asking for it first could deadlock with a job
    # that holds the machine and waits for the device.
    with quiet_machine():
        import_tvm_without_torch()
        from tunemill.benchmark.device import RemoteDevice
        from tunemill.benchmark.kernels.alone import time_bundle
        from tunemill.benchmark.runners.remote import remote_settings

        device = RemoteDevice(jobs[0].target, rpc)
        for job in jobs:
            if job.bundle is None:
                bench.withdraw(job.runner, "skipped", "it cannot run on a device behind RPC")
            else:
                bench.workers[job.runner] = InProcess(RunnerSession(job, remote_settings(device)))
        bench.check(out)
        bench.time()
        kernels = bench.optional_figure(
            "kernels", lambda tvm: time_bundle(tvm.bundle, device, tvm.shapes)
        )
        share = bench.optional_figure("share in TVM", RunnerSession.tvm_share)
    if device.unreachable:
        raise device.unreachable
    return _Extras(device.threads, kernels or [], share)
