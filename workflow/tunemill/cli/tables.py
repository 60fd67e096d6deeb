"""Rows on the terminal: a table for people, or JSON for scripts."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print only a JSON list of rows.")]


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool, title: str | None = None) -> None:
    if as_json:
        print(json.dumps(list(rows), indent=1))
        return
    from tunemill.report.terminal import print_table

    print_table(rows, title)
