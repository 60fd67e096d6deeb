"""A call's time right after a torch operation, and the CPU that is burnt after a call.

It reads the results of a run of serving.yaml. Every case has a process of its own, and they take
turns. The tight loops run in processes that have not loaded torch.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.benchmark import statistics
from tunemill.benchmark.runners import settings_of
from tunemill.benchmark.runners.base import RunnerSpec, private_copies
from tunemill.bundle.manifest import MANIFEST_FILE, BundleManifest
from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError
from tunemill.paths import Layout
from tunemill.runtime.program import Steps
from tunemill.support import machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.timing.rotation import rotate

PEERS = ("onnxruntime", "openvino")
TVM_POOL = "tvm_pool"
"""The bundle's kernels in TVM's virtual machine, on TVM's threads."""
CASES = [("tvm", False), (TVM_POOL, False), ("tvm", True), *((peer, True) for peer in PEERS)]
"""A runner, and whether a torch operation precedes each call."""
BLOCK_SECONDS = 0.15
IDLE_SECONDS = 0.3
"""Longer than any runner's threads spin, so that they do not slow the next one."""


def main(
    models: Annotated[list[str] | None, typer.Argument()] = None,
    results: Path = Path("results/serving"),
    rounds: int = 12,
    as_json: JsonOption = False,
) -> None:
    layout = Layout(results)
    built = sorted(x.parent.name for x in layout.bundle("host", "").glob(f"*/{MANIFEST_FILE}"))
    if not built:
        raise TunemillError(f"{results} has no bundle; run `make serving`")
    rows = []
    for model in models or built:
        rows.append({"model": model} | measure(layout, model, rounds))
        print(rows[-1], file=sys.stderr)
    print_rows(rows, as_json, "Medians, ms")


def measure(layout: Layout, model: str, rounds: int) -> dict[str, Any]:
    bundle = layout.bundle("host", model)
    target = BundleManifest.read(bundle / MANIFEST_FILE).target
    machine.set_threads(target.threads)
    with ExitStack() as stack:
        shared = {"export": layout.export(model), "bundle": bundle, "target": target}
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spawn = get_context("spawn")
        pools = {case: stack.enter_context(ProcessPoolExecutor(1, spawn)) for case in CASES}

        def take_turn(case: tuple[str, bool], _: int) -> tuple[list[float], float]:
            spec = RunnerSpec(runner=case[0], scratch=scratch, **shared)
            return pools[case].submit(block, spec.model_dump_json(), case[1]).result()

        rotate(CASES, 1, take_turn)
        turns = rotate(CASES, rounds, take_turn)
    blocks = {case: [times for times, _ in each] for case, each in turns.items()}
    names = {case: f"{case[0]} {'after torch' if case[1] else 'tight'}" for case in CASES}
    fastest_peer = min((blocks[peer, True] for peer in PEERS), key=statistics.median)
    ratios = {
        "after torch / tight": (blocks["tvm", True], blocks["tvm", False]),
        "fastest peer / tvm": (fastest_peer, blocks["tvm", True]),
        "tvm_pool / tvm": (blocks[TVM_POOL, False], blocks["tvm", False]),
    }
    burnt = {case: [[ms for _, ms in each]] for case, each in turns.items()}
    return (
        {names[case]: statistics.median(each) for case, each in blocks.items()}
        | {name: statistics.ratio(*pair).value for name, pair in ratios.items()}
        | {f"{names[case]}, burnt": statistics.median(each) for case, each in burnt.items()}
    )


def block(spec: str, after_torch: bool) -> tuple[list[float], float]:
    """The milliseconds of each call, and those of CPU that the process uses after the last."""
    call, before = fastest_call(spec, after_torch), preprocessing(after_torch)
    times = timed(call, before)
    used = time.process_time()
    time.sleep(IDLE_SECONDS)
    return times, (time.process_time() - used) * 1000


def timed(call: Callable[[], Any], before: Callable[[], Any]) -> list[float]:
    """Without the first call, which wakes the threads."""
    times: list[float] = []
    end = time.perf_counter() + BLOCK_SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        before()
        started = time.perf_counter()
        call()
        times.append((time.perf_counter() - started) * 1000)
    return times[1:]


@functools.cache
def preprocessing(after_torch: bool) -> Callable[[], Any]:
    if not after_torch:
        assert "torch" not in sys.modules
        return lambda: None
    import torch

    image = torch.rand(1, 3, 256, 256)
    return lambda: (torch.nn.functional.interpolate(image, 224, mode="bilinear") - 0.5) / 0.25


@functools.cache
def fastest_call(text: str, after_torch: bool) -> Callable[[], Any]:
    """Of a runner's settings, by their best of three blocks."""
    spec, before = RunnerSpec.model_validate_json(text), preprocessing(after_torch)
    if spec.runner == TVM_POOL:
        import_tvm_without_torch()
        manifest = BundleManifest.read(spec.bundle_folder / MANIFEST_FILE)
        run = Steps(spec.bundle_folder, manifest, spec.target.threads).program()
        return functools.partial(run, private_copies(spec.inputs), False)

    def take_turn(call: Callable[[], Any], _: int) -> float:
        time.sleep(IDLE_SECONDS)
        return statistics.median([timed(call, before)])

    calls = [build().bind(spec.inputs) for build in settings_of(spec).values()]
    medians = rotate(calls, 3, take_turn)
    return min(calls, key=lambda call: min(medians[call]))


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"serving: {error}")
