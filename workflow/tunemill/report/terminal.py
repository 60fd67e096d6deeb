"""Tables on the terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunemill.report import formats
from tunemill.support.text import one_line

# In a log or a pipe, rows are not wrapped, so that grep finds a whole row.
_UNBOUNDED = 10_000


def print_table(
    rows: Sequence[Mapping[str, Any]], title: str | None = None, stream: TextIO | None = None
) -> None:
    is_terminal = (stream or sys.stdout).isatty()
    console = Console(file=stream, force_jupyter=False, force_terminal=is_terminal)
    if not is_terminal:
        console.width = _UNBOUNDED
    if title:
        console.print(Text(title, style="bold"))
    if not rows:
        console.print("(no rows)")
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    for column in columns:
        numeric = any(type(row.get(column)) in (int, float) for row in rows)
        table.add_column(Text(column), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        # Text, so that brackets in a name or a reason are not read as markup.
        table.add_row(*(Text(_cell(row.get(column))) for column in columns))
    console.print(table)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return formats.number(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return one_line(", ".join(map(str, value)))
    return one_line(str(value))
