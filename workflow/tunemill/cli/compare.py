"""`tunemill compare`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunemill.cli.tables import JsonOption, print_rows
from tunemill.errors import TunemillError


def compare(
    old: Annotated[Path, typer.Argument(help="The results folder to compare with.")],
    new: Annotated[Path, typer.Argument(help="The results folder to judge.")],
    threshold: Annotated[float, typer.Option(help="The slowdown to tolerate, in percent.")] = 10,
    absolute: Annotated[
        bool, typer.Option("--absolute", help="Count a slowdown even if the peers share it.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Compare two runs. Exits with 1 if a model got slower, stopped passing or vanished."""
    from tunemill.report.compare import compare_runs

    if not threshold >= 0:
        raise TunemillError(f"--threshold {threshold:g} is not a slowdown; give 0 or more percent")
    comparison = compare_runs(old, new, threshold / 100, absolute)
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
