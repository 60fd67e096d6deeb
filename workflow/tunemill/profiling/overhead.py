"""The cost of a call and of an operator, from chains of two lengths."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from tunemill.benchmark import statistics
from tunemill.benchmark.benchmark import Benchmark
from tunemill.benchmark.measurement import RunnerResult
from tunemill.benchmark.process import InProcess
from tunemill.benchmark.runners import settings_of
from tunemill.benchmark.runners.base import Job
from tunemill.benchmark.session import RunnerSession
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.errors import Status

# No runtime dispatches an operator this quickly: below it, the chain has become one kernel.
FUSED_BELOW_US = 0.01
_NO_COST = "more operators cost nothing measurable: the chain is fused, or too short"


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


def measure_overhead(
    single: Job, chain: Job, length: int, settings: BenchmarkConfig, threads: int | None
) -> list[Overhead]:
    """Runners share this process: with one thread each, they have no pools that could spin."""
    # Both lengths are in one rotation, or the machine's drift would look like a cost.
    with closing(Benchmark(settings)) as bench:
        for runner in settings.runners:
            for name, job in {f"{runner} single": single, runner: chain}.items():
                bench.workers[name] = InProcess(RunnerSession(job.changed(runner=runner)))
        bench.check(chain.scratch)
        bench.time()
    rows = []
    for runner in settings.runners:
        long = bench.results[runner]
        row = overhead_of(bench.results[f"{runner} single"], long, length)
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


def _throughput(job: Job, setting: str, threads: int, settings: BenchmarkConfig) -> float:
    """Each thread has an engine of its own, since OpenVINO's requests cannot be shared."""
    calls, build = settings.repeat or 1, settings_of(job)[setting]
    one_at_a_time, all_ready = threading.Lock(), threading.Barrier(threads)

    def call_repeatedly(_: int) -> tuple[float, float]:
        try:
            with one_at_a_time:  # compilers are not reentrant
                engine = build()
                call = engine.bind(job.inputs)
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
