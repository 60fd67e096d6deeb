"""`tunemill compare`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError
from tunemill.support.text import one_line


def compare(
    old: Annotated[Path, typer.Argument(help="The results folder to compare with.")],
    new: Annotated[Path, typer.Argument(help="The results folder to judge.")],
    threshold: Annotated[float, typer.Option(help="The slowdown to tolerate, in percent.")] = 10,
    absolute: Annotated[
        bool, typer.Option("--absolute", help="Count a slowdown even if the peers share it.")
    ] = False,
    quality_threshold: Annotated[
        float, typer.Option(help="The fall in quality to tolerate.")
    ] = 0.002,
    as_json: JsonOption = False,
) -> None:
    """Compare two runs.

    Exits with 1 if a model got slower, lost quality, stopped passing or vanished, and with 2 if it
    cannot compare them.
    """
    from tunemill.report.compare import compare_runs

    try:
        comparison = compare_runs(old, new, threshold / 100, absolute, quality_threshold)
    except (TunemillError, OSError) as error:
        print(f"tunemill: {one_line(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
    rows = [
        dataclasses.asdict(change) | ({"regression": change.regression} if as_json else {})
        for change in comparison.changes
    ]
    print_rows(rows, as_json)
    regressions = sum(change.regression for change in comparison.changes)
    closing = f"{regressions} of {len(rows)} regressed." if regressions else "No regression."
    for line in (*comparison.notes, closing):
        print(line, file=sys.stderr if as_json else sys.stdout)
    if regressions:
        raise typer.Exit(1)
