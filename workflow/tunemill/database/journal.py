"""A task's journal: an append-only file that gets each trial as soon as it is measured.

Each line is a JSON array, `[entry, payload]`. The first entry is the header. The payload is
MetaSchedule's own JSON for a workload or a record, and the entry holds its digest.

Older lines are never rewritten. A newer release appends a header of its own before its entries.
"""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from tunemill.database.history import (
    FinishedSearch,
    History,
    TaskInfo,
    TaskResult,
    Trial,
    setup_key,
)
from tunemill.database.payloads import Span, record_id, workload_id
from tunemill.errors import TunemillError
from tunemill.kernels.tasks import Task
from tunemill.support.records import write_atomically
from tunemill.targets.target import Target

FORMAT = "tunemill-journal"
VERSION = 5
"""Version 2 added `FinishedSearch.space`, 3 the stop reason `strategy`, 4 `least_gain`, and
5 `FinishedSearch.alternatives`."""
SUFFIX = ".jsonl"

_log = logging.getLogger(__name__)
_decoder = json.JSONDecoder()


def journal_folder(folder: Path, target: Target) -> Path:
    return folder / "tasks" / setup_key(target)


class Journal:
    """Opening one reads it. A torn last line is left out, and the next append replaces it."""

    def __init__(self, path: Path, task: TaskInfo) -> None:
        self.path = path
        self.result_path = path.with_suffix(".json")
        self.history = History(task)
        self.payloads: dict[str, Span] = {}
        self._end = 0
        self._version: int | None = None
        if path.exists():
            self._read()

    @classmethod
    def of(cls, folder: Path, target: Target, task: Task) -> Self:
        return cls(journal_folder(folder, target) / f"{task.id}{SUFFIX}", TaskInfo.of(task))

    @classmethod
    def existing(cls, path: Path) -> Self | None:
        """The journal at a path, or None if it was cut off before its header was whole."""
        with path.open("rb") as file:
            line = file.readline()
        return cls(path, _read_header(path, line)[1]) if line.endswith(b"\n") else None

    def trace(self, trial: Trial) -> Any:
        return json.loads(self.payloads[trial.id].read())[0]

    def add_workload(self, workload: bytes) -> str:
        identity = workload_id(workload)
        if identity not in self.payloads:
            self.payloads[identity] = self._append({"workload": identity}, workload)
        return identity

    def add_trial(self, trial: Trial, record: bytes | None) -> None:
        span = self._append({"trial": trial.model_dump(mode="json")}, record or b"null")
        self.history.trials[trial.id] = trial
        if record is not None:
            self.payloads[trial.id] = span

    def add_search(self, search: FinishedSearch) -> None:
        self._append({"verdict": search.model_dump(mode="json")})
        self.history.add_searches([search])

    def write_result(self) -> None:
        TaskResult.of(self.history).write(self.result_path)

    def restore(self, history: History, payloads: dict[str, Span]) -> None:
        """Append the trials and searches that a database has and this journal lacks."""
        for trial in history.ordered_trials():
            if trial.id in self.history.trials:
                continue
            if trial.id in payloads:
                self.add_workload(payloads[trial.workload].read())
            self.add_trial(trial, payloads[trial.id].read() if trial.id in payloads else None)
        for search in history.searches:
            if search not in self.history.searches:
                self.add_search(search)

    def _append(self, entry: dict[str, Any], payload: bytes = b"null") -> Span:
        before = b"[" + json.dumps(entry).encode() + b","
        if self._version != VERSION:
            header = {"format": FORMAT, "version": VERSION, "task": self.history.task.model_dump()}
            before = json.dumps([header, None]).encode() + b"\n" + before
        line = before + payload + b"]\n"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                if file.tell() > self._end:
                    file.truncate(self._end)
                file.write(line)
                file.flush()
                os.fdatasync(file.fileno())
        except OSError as error:
            raise TunemillError(
                f"cannot write {self.path}: {error.strerror}; mend that and run again, "
                "and tuning resumes where it stopped"
            ) from None
        span = Span(self.path, self._end + len(before), len(payload))
        self._end += len(line)
        self._version = VERSION
        return span

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):
                    break
                if number == 1:
                    self._version, _ = _read_header(self.path, line)
                elif line.strip():
                    try:
                        self._read_line(line.rstrip())
                    except (ValueError, KeyError, TypeError):
                        _log.warning("line %d of %s is damaged and is left out", number, self.path)
                self._end += len(line)

    def _read_line(self, line: bytes) -> None:
        # Entries are ASCII, so the decoder's offsets are the file's.
        entry, comma = _decoder.raw_decode(line.decode("latin-1"), 1)
        payload = line[comma + 1 : -1]
        span = Span(self.path, self._end + comma + 1, len(payload))
        if "format" in entry:
            self._version = _readable_version(self.path, entry)
        elif "workload" in entry:
            if workload_id(payload) != entry["workload"]:
                raise ValueError("the workload does not match its digest")
            self.payloads[entry["workload"]] = span
        elif "trial" in entry:
            trial = Trial.model_validate(entry["trial"])
            if trial.status == "ok" and not trial.pruned:
                is_whole = record_id(trial.workload, payload) == trial.id
                if not is_whole or trial.workload not in self.payloads:
                    raise ValueError("the record or its workload is not whole")
                self.payloads[trial.id] = span
            self.history.trials[trial.id] = trial
        else:
            search = FinishedSearch.model_validate(entry["verdict"])
            if search.winner and search.winner.id not in self.history.trials:
                raise ValueError("the winner is missing")
            self.history.add_searches([search])


def add_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Append those lines of another copy of a journal that this one lacks."""
    content = path.read_bytes() if path.exists() else b""
    own = content[: content.rfind(b"\n") + 1].splitlines(keepends=True)
    known = set(own)
    if new := [line for line in dict.fromkeys(lines) if line not in known]:
        write_atomically(path, b"".join(own + new))
        if (journal := Journal.existing(path)) and journal.history.searches:
            journal.write_result()


def _readable_version(path: Path, header: dict[str, Any]) -> int:
    if header["version"] > VERSION:
        raise TunemillError(
            f"{path} has format version {header['version']} and this tunemill reads up to "
            f"{VERSION}; upgrade tunemill"
        )
    return int(header["version"])


def _read_header(path: Path, line: bytes) -> tuple[int, TaskInfo]:
    try:
        header, _ = json.loads(line)
        return _readable_version(path, header), TaskInfo.model_validate(header["task"])
    except (ValueError, KeyError, TypeError):
        raise TunemillError(
            f"{path} does not start as a journal does; move it away and run again"
        ) from None
