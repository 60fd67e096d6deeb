"""What a run ends by printing. It is a record, since a run with nothing to do prints it too."""

import os
from pathlib import Path
from typing import TextIO

from tunemill.outcome import Failure
from tunemill.support.records import Record, Value
from tunemill.support.text import one_line

ENDING_FILE = "ending.json"
_LOAD = "model = tunemill.load({!r})"
_NOTES_SHOWN = 3
_FAILURES_SHOWN = 10


class FailedModel(Value):
    label: str
    failure: Failure


class Ending(Record):
    FORMAT = "tunemill-ending"

    verdicts: tuple[dict[str, str], ...]
    headline: str
    notes: tuple[str, ...]
    bundles: tuple[str, ...]
    """Those that passed, relative to the results folder."""
    failures: tuple[FailedModel, ...]
    """Those on this machine that were not expected."""

    def paths(self, results: Path, load: str = _LOAD) -> list[str]:
        bundles = [shown(results / each) for each in self.bundles]
        return [
            *(f"Bundle: {each}" for each in bundles),
            f"Report: {shown(results / 'report' / 'index.html')}",
            *(f"Load:   {load.format(each)}" for each in bundles[:1]),
        ]


def print_ending(ending: Ending, results: Path, stream: TextIO, load: str = _LOAD) -> None:
    from tunemill.report.terminal import print_table  # it loads NumPy

    print(file=stream)
    print_table(ending.verdicts, stream=stream)
    lines = [ending.headline] * (len(ending.verdicts) > 1) + list(ending.notes[:_NOTES_SHOWN])
    if (more := len(ending.notes) - _NOTES_SHOWN) > 0:
        lines.append(f"The report has {more} more note(s).")
    print(*lines, "", *ending.paths(results, load), sep="\n", file=stream, flush=True)


def print_failures(ending: Ending, results: Path, stream: TextIO) -> None:
    if (more := len(ending.failures) - _FAILURES_SHOWN) > 0:
        print(f"The report has {more} more failure(s) than these.", file=stream)
    for each in ending.failures[:_FAILURES_SHOWN]:
        print(f"{each.label}: {each.failure.status}: {one_line(each.failure.reason)}", file=stream)
        print(f"Log: {shown(results / each.failure.log)}", file=stream, flush=True)


def shown(path: Path) -> str:
    """Relative to the working directory, if it lies there."""
    path = Path(os.path.normpath(path.absolute()))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
