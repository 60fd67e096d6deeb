"""`tunemill subgraphs`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tunemill.cli.lists import ListOptionsCommand
from tunemill.cli.tables import JsonOption, print_rows
from tunemill.config.base import suggest
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.model import ModelSpec
from tunemill.config.target import TargetConfig
from tunemill.database.database import Database
from tunemill.errors import TunemillError
from tunemill.models.entries import expand
from tunemill.models.sources.fuser_log import read_graphs, select, whole

RUNNERS = ("interpreter", "nnc_static", "nnc_dynamic", "nvfuser", "inductor", "tvm")


class SubgraphsCommand(ListOptionsCommand):
    """Tells the log's path from the values of a list option that comes before it."""

    LISTS = ("--graphs", "--runners")

    def is_value(self, option: str, word: str) -> bool:
        if option == "--graphs":
            return word.replace(",", "").isdecimal()
        return word in RUNNERS or not Path(word).exists()

    def values(self, word: str) -> list[str]:
        return word.split(",")


def subgraphs(
    log: Annotated[
        Path,
        typer.Argument(help='Standard error under PYTORCH_JIT_LOG_LEVEL=">>tensorexpr_fuser".'),
    ],
    graphs: Annotated[
        list[int] | None, typer.Option(metavar="N...", help="Counted from 0. Default: all.")
    ] = None,
    runners: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help=f"Of {', '.join(RUNNERS)}. Default: all."),
    ] = None,
    output: Annotated[
        bool, typer.Option("--output", help="Print the graphs, and time nothing.")
    ] = False,
    database: Annotated[
        Path | None,
        typer.Option(help="A tuned database's folder, for tvm. Default: default schedules."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Default: the physical cores.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="Of timing per graph.")] = 2,
    as_json: JsonOption = False,
) -> None:
    """Time, or print, the subgraphs in a TorchScript fuser log."""
    for runner in runners or ():
        if runner not in RUNNERS:
            raise TunemillError(f"there is no runner {runner!r}; {suggest(runner, RUNNERS)}")
    if database and not database.is_dir():
        raise TunemillError(f"there is no folder {database}; name <results>/database/<target>")
    texts = read_graphs(log)
    numbers = select(log, len(texts), graphs or ())
    complete = [number for number in numbers if texts[number] is not None]
    rows: list[dict[str, Any]] = []
    if complete and output:
        _print_graphs({number: str(texts[number]) for number in complete}, as_json)
    elif complete:
        rows = _time(log, complete, runners or list(RUNNERS), database, threads, seconds)
        print_rows(rows, as_json, "Gains are against the interpreter")
    for number in numbers:
        whole(texts[number], log, number)
    if any(row["status"].startswith("fail") or row["status"] == "timeout" for row in rows):
        raise typer.Exit(1)


def _print_graphs(texts: dict[int, str], as_json: bool) -> None:
    if as_json:
        print_rows([{"graph": number, "text": text} for number, text in texts.items()], as_json)
    else:
        print("\n".join(f"# graph {number}\n{text}" for number, text in texts.items()), end="")


def _time(
    log: Path,
    numbers: list[int],
    runners: list[str],
    database: Path | None,
    threads: int | None,
    seconds: float,
) -> list[dict[str, Any]]:
    from tunemill.profiling.subgraphs import time_subgraph
    from tunemill.targets.resolve import resolve_target

    if database:
        Database(database).check_usable()
    target = resolve_target(TargetConfig(threads=threads))
    spec = ModelSpec.model_validate({"model": f"fuser_log:{log}", "graphs": numbers})
    settings = BenchmarkConfig(seconds=seconds)
    rows: list[dict[str, Any]] = []
    for entry in expand([spec], base=Path.cwd()):
        print(f"timing graph {entry.ref}", file=sys.stderr)
        with _output_discarded():
            timed = time_subgraph(entry, runners, target, database, settings)
        rows += map(dataclasses.asdict, timed)
    return rows


@contextlib.contextmanager
def _output_discarded() -> Iterator[None]:
    """Silences the stages and their child processes. The rows already say what went wrong."""
    streams = (sys.__stdout__, sys.__stderr__)
    with contextlib.ExitStack() as restore, open(os.devnull, "w") as sink:  # noqa: PTH123
        for stream in filter(None, streams):
            stream.flush()
            saved = os.dup(stream.fileno())
            restore.callback(os.close, saved)
            restore.callback(os.dup2, saved, stream.fileno())
            restore.callback(stream.flush)
            os.dup2(sink.fileno(), stream.fileno())
        yield
