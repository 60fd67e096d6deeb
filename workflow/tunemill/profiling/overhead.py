"""The cost of a call and of an operator, from chains of two lengths."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tunemill.benchmark import statistics
from tunemill.benchmark.group import RunnerGroup
from tunemill.benchmark.measurement import RunnerResult
from tunemill.benchmark.process import InProcess
from tunemill.benchmark.runners import settings_of
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.benchmark.session import RunnerSession
from tunemill.compile.stage import compile_bundle, extract_and_compile
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.model import ModelSpec
from tunemill.errors import Status, TunemillError
from tunemill.export.stage import export
from tunemill.extract.lowered import LOWERED_FILE, LoweredModel
from tunemill.extract.stage import lower
from tunemill.importer.segments import tvm_segments
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand
from tunemill.targets.target import Target

# No runtime dispatches an operator this quickly: below it, the chain has become one kernel.
FUSED_BELOW_US = 0.01
_NO_COST = "more operators cost nothing measurable: the chain is fused, or too short"

# Both operands are inputs, so nothing can be worked out before the call.
_SOURCE = """import torch


class Chain(torch.nn.Module):
    def forward(self, x, y):
        for _ in range({length}):
            x = torch.{operator}(x, y)
        return x

    def get_example_inputs(self):
        return 1 + torch.rand(1), 1 + torch.rand(1) / {length}
"""


@dataclass(frozen=True)
class Overhead:
    runner: str
    status: Status
    one_operator_us: float | None = None
    """A whole call of a model with one operator."""
    chain_us: float | None = None
    call_us: float | None = None
    operator_us: float | None = None
    calls_per_second: float | None = None
    """Of the chain, from all the calling threads together."""
    note: str | None = None


def build_chain(operator: str, length: int, target: Target, folder: Path) -> RunnerSpec:
    """Export and compile the chain. Returns the spec of the `tvm` runner."""
    spec = RunnerSpec.in_folder(folder, target)
    spec.bundle_folder.mkdir(parents=True)
    (folder / "chain.py").write_text(_SOURCE.format(operator=operator, length=length))
    [entry] = expand([ModelSpec.model_validate("path:chain.py,class:Chain")], base=folder)
    export(entry, spec.export)
    import_model(spec.export, folder)
    if length == 1:
        extract_and_compile(folder, target, None, "auto", spec.bundle_folder)
    else:
        _compile_unfused(folder, length, target, spec.bundle_folder)
    return spec


def _compile_unfused(imported: Path, length: int, target: Target, bundle: Path) -> None:
    """The compile stage would fuse the chain into one kernel, leaving no launches to measure."""
    [segment] = tvm_segments(imported)
    count = sum(len(block.bindings) for block in segment.module()["main"].body.blocks)
    graph = lower(segment, target, "auto", unfused=range(count))
    if len(graph.calls) < length:
        raise TunemillError(
            f"{length} operators were folded into {len(graph.calls)}; choose another operator"
        )
    LoweredModel(segments={segment.name: graph}).write(imported / LOWERED_FILE)
    compile_bundle(imported, imported, target, None, bundle)


def measure_overhead(
    single: RunnerSpec,
    chain: RunnerSpec,
    length: int,
    settings: BenchmarkConfig,
    threads: int | None,
) -> list[Overhead]:
    """Runners share this process: with one thread each, they have no pools that could spin."""
    # Both lengths are in one rotation, or the machine's drift would look like a cost.
    with closing(RunnerGroup(settings)) as group:
        for runner in settings.runners:
            for name, spec in {f"{runner} single": single, runner: chain}.items():
                group.workers[name] = InProcess(RunnerSession(spec.changed(runner=runner)))
        group.check(chain.scratch)
        group.time()
    rows = []
    for runner in settings.runners:
        long = group.results[runner]
        row = overhead_of(group.results[f"{runner} single"], long, length)
        if threads is not None and row.chain_us is not None:
            rate = _throughput(chain.changed(runner=runner), str(long.setting), threads, settings)
            row = replace(row, calls_per_second=rate)
        rows.append(row)
    return rows


def overhead_of(short: RunnerResult, long: RunnerResult, length: int) -> Overhead:
    """From a runner's timings of one operator, and of a chain of `length`."""
    worse = short if short.status != "pass" else long
    if not (short.blocks and long.blocks):
        return Overhead(long.runner, worse.status, note=short.reason or long.reason)
    one_us, chain_us = (statistics.median(row.blocks) * 1000 for row in (short, long))
    operator_us = (chain_us - one_us) / (length - 1)
    least_growth = statistics.ratio(long.blocks, short.blocks).low
    fused = operator_us < FUSED_BELOW_US or (least_growth is not None and least_growth <= 1)
    return Overhead(
        runner=long.runner,
        status=worse.status,
        one_operator_us=one_us,
        chain_us=chain_us,
        call_us=one_us if fused else max(one_us - operator_us, 0),
        operator_us=None if fused else operator_us,
        note=worse.reason or (_NO_COST if fused else None),
    )


def _throughput(spec: RunnerSpec, setting: str, threads: int, settings: BenchmarkConfig) -> float:
    """Each thread has an engine of its own, since OpenVINO's requests cannot be shared."""
    calls, build = settings.repeat or 1, settings_of(spec)[setting]
    one_at_a_time, all_ready = threading.Lock(), threading.Barrier(threads)

    def call_repeatedly(_: int) -> tuple[float, float]:
        try:
            with one_at_a_time:  # compilers are not reentrant
                engine = build()
                call = engine.bind(spec.inputs)
                engine.time(call, settings.warmup + 1)
        except BaseException:
            all_ready.abort()
            raise
        all_ready.wait()
        started = time.perf_counter()
        engine.time(call, calls)
        return started, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        starts, ends = zip(*pool.map(call_repeatedly, range(threads)), strict=True)
    return threads * calls / (max(ends) - min(starts))
