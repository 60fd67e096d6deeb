"""Time the graphs of a TorchScript fuser log under each way of running them."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tunemill.benchmark import statistics
from tunemill.benchmark.benchmark import Benchmark
from tunemill.benchmark.measurement import RunnerResult
from tunemill.benchmark.process import RunnerProcess
from tunemill.benchmark.runners.base import Job
from tunemill.benchmark.session import failed
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile.stage import extract_and_compile
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.errors import Status
from tunemill.export.stage import export
from tunemill.importer.stage import import_model
from tunemill.models.entry import ModelEntry
from tunemill.support.machine_lock import busy_machine, quiet_machine
from tunemill.targets.target import Target

BASELINE = "interpreter"


@dataclass(frozen=True)
class SubgraphRow:
    graph: int
    runner: str
    status: Status
    median_us: float | None = None
    gain: float | None = None
    """How many times as fast as the baseline. Only between runners whose answers are right."""
    gain_low: float | None = None
    gain_high: float | None = None
    reason: str | None = None
    tuned_kernels: int | None = None
    """For tvm: how many of its kernels had a record in the database."""


def why_unavailable(runner: str) -> str | None:
    if runner == "nvfuser":
        return "unavailable: nvFuser is no longer part of TorchScript, and ran only on GPUs"
    if runner.startswith("nnc") and not torch._C._llvm_enabled():
        return f"unavailable: PyTorch {torch.__version__} lacks the LLVM that NNC needs on a CPU"
    return None


def time_subgraph(
    entry: ModelEntry,
    runners: Sequence[str],
    target: Target,
    database: Path | None,
    settings: BenchmarkConfig,
) -> list[SubgraphRow]:
    """One row for the baseline and for each runner, whatever goes wrong with the graph."""
    runners = list(dict.fromkeys([BASELINE, *runners]))
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Benchmark(settings)) as bench,
        busy_machine(),
    ):
        folder = Path(scratch)
        job = Job(
            runner="",
            export=folder / "export",
            bundle=folder / "bundle",
            target=target,
            scratch=folder,
        )
        for runner in runners:
            if reason := why_unavailable(runner):
                bench.withdraw(runner, "skipped", reason)

        def remaining() -> list[str]:
            return [runner for runner in runners if runner not in bench.results]

        with _withdrawing(bench, remaining(), "fail_export"):
            export(entry, job.export)
        tuned = {}
        if "tvm" in remaining():
            with _withdrawing(bench, ["tvm"], "fail_build"):
                tuned["tvm"] = sum(kernel.tuned for kernel in _compile(job, database).kernels)
        for runner in remaining():
            own = job.model_copy(update={"runner": f"subgraph:{runner}"})
            bench.workers[runner] = RunnerProcess(own, settings.runner_minutes * 60)
        bench.check(folder)
        with quiet_machine():
            bench.time()
    rows = (_row(int(entry.ref), runner, bench.results) for runner in runners)
    return [replace(row, tuned_kernels=tuned.get(row.runner)) for row in rows]


@contextlib.contextmanager
def _withdrawing(bench: Benchmark, runners: list[str], status: Status) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # one bad graph must not stop the rest
        for runner in runners:
            failure = failed(runner, error, status)
            bench.withdraw(runner, failure.status, str(failure.reason))


def _compile(job: Job, database: Path | None) -> KernelList:
    assert job.bundle is not None
    imported = job.scratch / "import"
    imported.mkdir()
    job.bundle.mkdir()
    import_model(job.export, imported)
    extract_and_compile(imported, job.target, database, "auto", job.bundle)
    return KernelList.read(job.bundle / KERNELS_FILE)


def _row(graph: int, runner: str, results: dict[str, RunnerResult]) -> SubgraphRow:
    result, baseline = results[runner], results[BASELINE]
    if not result.blocks:
        return SubgraphRow(graph, runner, result.status, reason=result.reason)
    median_us = statistics.median(result.blocks) * 1000
    if not result.status == baseline.status == "pass":
        return SubgraphRow(graph, runner, result.status, median_us, reason=result.reason)
    if runner == BASELINE:
        return SubgraphRow(graph, runner, "pass", median_us, gain=1.0)
    gain = statistics.ratio(baseline.blocks, result.blocks)
    return SubgraphRow(graph, runner, "pass", median_us, gain.value, gain.low, gain.high)
