"""`tunemill overhead`."""

import dataclasses
import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.config.base import suggest
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.target import TargetConfig
from tunemill.errors import TunemillError
from tunemill.support import machine
from tunemill.support.machine_lock import busy_machine, quiet_machine

_DEFAULT_RUNNERS = ("torchscript", "onnxruntime", "openvino", "inductor")


def overhead(
    operator: Annotated[
        Literal["add", "sub", "mul", "div"], typer.Option(help="The operator to repeat.")
    ] = "add",
    operators: Annotated[int, typer.Option(min=2, max=2000, help="The chain's length.")] = 100,
    warmup: Annotated[int, typer.Option(min=0, max=100_000, help="Untimed calls.")] = 100,
    iterations: Annotated[int, typer.Option(min=1, max=1_000_000, help="Timed calls.")] = 2000,
    threads: Annotated[
        int | None, typer.Option(min=1, max=256, help="Also measure throughput from this many.")
    ] = None,
    runners: Annotated[
        list[str] | None,
        typer.Option(help="Beside tvm and eager. Repeatable, or with commas. Default: all."),
    ] = None,
    print_module: Annotated[
        bool, typer.Option("--print-module", help="Print the traced TorchScript module.")
    ] = False,
    save_module: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the traced TorchScript module.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure what each runner costs per call and per operator, on one-element tensors."""
    settings = BenchmarkConfig(against=_peers(runners), warmup=warmup, repeat=iterations)
    machine.set_threads(1)
    from tunemill.benchmark.runners.torchscript import trace
    from tunemill.profiling.overhead import build_chain, measure_overhead
    from tunemill.targets.resolve import resolve_target

    target = resolve_target(TargetConfig(threads=1))
    # The stages write their logs to stdout. Whatever goes wrong there is in the rows.
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        with busy_machine():
            single = build_chain(operator, 1, target, Path(folder, "single"))
            chain = build_chain(operator, operators, target, Path(folder, "chain"))
            traced = trace(chain) if print_module or save_module else None
            if traced and save_module:
                save_module.write_bytes(traced.save_to_buffer())
        with quiet_machine():
            costs = measure_overhead(single, chain, operators, settings, threads)
    if traced and print_module:
        print(traced.inlined_graph, file=sys.stderr if as_json else sys.stdout)
    rows = [dataclasses.asdict(cost) for cost in costs]
    if threads is None and not as_json:
        for row in rows:
            del row["calls_per_second"]
    print_rows(rows, as_json, f"A chain of {operators} x {operator}")


def _peers(given: list[str] | None) -> tuple[Any, ...]:
    known = ("tvm", "eager", *_DEFAULT_RUNNERS)
    names = [name.strip() for text in given or _DEFAULT_RUNNERS for name in text.split(",")]
    for name in names:
        if name not in known:
            raise TunemillError(f"there is no runner {name!r}; {suggest(name, known)}")
    return tuple(name for name in names if name != "tvm")
