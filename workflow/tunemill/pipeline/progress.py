"""A run's progress by stage: a live display on a terminal, and plain lines anywhere else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress as Display
    from rich.progress import TaskID

STAGES = {
    "Exporting": ("export", "export"),
    "Making the examples": ("examples", "examples"),
    "Importing": ("import", "import_model"),
    "Calibrating": ("calibrate", "calibrate"),
    "Extracting": ("extract", "extract"),
    "Tuning": ("tune", "tune"),
    "Compiling": ("compile", "compile", "compile_untuned"),
    "Checking and timing": ("benchmark", "benchmark_model"),
    "Writing the report": ("report", "write_report"),
}
"""By how their messages start, each with its rules. The other rules take only a moment."""


def _stage_of(message: str) -> str | None:
    return next((names[0] for start, names in STAGES.items() if message.startswith(start)), None)


class Progress:
    """A line as each job starts. All batches of tuning share one."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._tunes = False

    def expect(self, rule: str, jobs: int) -> None:
        pass

    def start(self, job: str, message: str) -> None:
        if (stage := _stage_of(message)) and not (stage == "tune" and self._tunes):
            self._tunes |= stage == "tune"
            self.say("Tuning" if stage == "tune" else message)

    def finish(self, job: str) -> None:
        pass

    def say(self, line: str) -> None:
        print(line, file=self._stream, flush=True)


class _LiveProgress(Progress):
    """A row for each stage that has started: its jobs done, its time, and a job that is running."""

    def __init__(self, display: "Display") -> None:
        self._display = display
        self._rows: dict[str, TaskID] = {}
        self._expected: Counter[str] = Counter()
        self._finished: Counter[str] = Counter()
        self._running: dict[str, tuple[str, str]] = {}

    def expect(self, rule: str, jobs: int) -> None:
        self._expected.update({stage: jobs for stage, *rules in STAGES.values() if rule in rules})

    def start(self, job: str, message: str) -> None:
        if stage := _stage_of(message):
            if stage not in self._rows:
                self._rows[stage] = self._display.add_task(stage, job="")
            self._running[job] = stage, message
            self._update(stage)

    def finish(self, job: str) -> None:
        if job in self._running:
            stage, _ = self._running.pop(job)
            self._finished[stage] += 1
            self._update(stage)

    def _update(self, stage: str) -> None:
        running = [message for each, message in self._running.values() if each == stage]
        done = self._finished[stage]
        total = max(self._expected[stage], done + len(running))
        self._display.update(
            self._rows[stage], completed=done, total=total, job="".join(running[:1])
        )

    def say(self, line: str) -> None:
        self._display.console.print(line, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_on(stream: TextIO) -> Iterator[Progress]:
    if not stream.isatty():
        yield Progress(stream)
        return
    from rich import progress
    from rich.console import Console

    # Each refresh takes processor time from the jobs that are timing.
    with progress.Progress(
        progress.SpinnerColumn(finished_text="✓"),
        progress.TextColumn("{task.description}"),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[job]}", markup=False),
        console=Console(file=stream),
        refresh_per_second=1,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        yield _LiveProgress(display)
