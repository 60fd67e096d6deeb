"""A dynamic bundle beside static ones at its samples, and beside ONNX Runtime at any length.

It reads the results of a run of dynamic.yaml, and times by the benchmark stage's protocol.
"""

import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.benchmark import statistics
from tunemill.benchmark.measurement import read_measurements
from tunemill.benchmark.stage import benchmark
from tunemill.cli.tables import print_rows
from tunemill.errors import TunemillError
from tunemill.export.stage import export
from tunemill.paths import Layout
from tunemill.pipeline.run import Run
from tunemill.support import machine
from tunemill.targets.target import Target

LENGTHS = [2, 7, 16, 17, 49, 77, 78, 128, 145, 209]


def main(
    lengths: Annotated[list[int] | None, typer.Argument()] = None,
    results: Path = Path("results/dynamic"),
) -> None:
    run = Run.read(Layout(results).run)
    rows = []
    for length in lengths or LENGTHS:
        rows.append(measure(run, length))
        print(rows[-1], file=sys.stderr)
    print_rows(rows, False, "Median latency, ms")


def measure(run: Run, length: int) -> dict[str, Any]:
    """The static bundle takes the place of `tvm_untuned`, so that both are in one rotation."""
    layout = run.layout
    target, static = Target.read(layout.target("host")), layout.bundle("host", f"static-{length}")
    machine.set_threads(target.threads)
    against = ("onnxruntime", *["tvm_untuned"] * static.exists())
    settings = run.config.benchmark.model_copy(update={"against": against})
    entry = run.models["dynamic"].entry.model_copy(update={"dynamic": {}, "seq_len": length})
    with tempfile.TemporaryDirectory() as scratch:
        exported, out = Path(scratch, "export"), Path(scratch, "benchmark")
        export(entry, exported)
        benchmark(exported, layout.bundle("host", "dynamic"), static, target, settings, None, out)
        [measurement] = read_measurements(out)
    if wrong := [row for row in measurement.rows if row.status != "pass"]:
        raise TunemillError(f"{wrong[0].runner} at {length}: {wrong[0].reason}")
    ms = {row.runner: statistics.median(row.blocks) for row in measurement.rows}
    return {
        "length": length,
        "dynamic": ms["tvm"],
        "static": ms.get("tvm_untuned"),
        "onnxruntime": ms["onnxruntime"],
        "dynamic / static": ms["tvm"] / ms["tvm_untuned"] if static.exists() else None,
        "onnxruntime / dynamic": ms["onnxruntime"] / ms["tvm"],
    }


if __name__ == "__main__":
    try:
        typer.run(main)
    except TunemillError as error:
        sys.exit(f"dynamic: {error}")
