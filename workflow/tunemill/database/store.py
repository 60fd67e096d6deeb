"""The files of a database folder: MetaSchedule's two, our manifest, and the list of trials.

The manifest and the list name records by digest, not by line, so stock TVM may append to its
files. A record that neither names is a plain one: kept, but never trusted without being timed.
"""

import codecs
import filecmp
import itertools
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pydantic import TypeAdapter

from tunemill.database.history import FinishedSearch, History, TaskInfo, Trial
from tunemill.database.payloads import Span, read_spans, record_id, workload_id
from tunemill.errors import TunemillError
from tunemill.support.records import Record, Value
from tunemill.targets.target import Target

WORKLOADS_FILE = "database_workload.json"
RECORDS_FILE = "database_tuning_record.json"
TRIALS_FILE = "trials.jsonl"
MANIFEST_FILE = "manifest.json"

# The manifest comes last: once its new copy exists, the other new copies are whole.
_FILES = (WORKLOADS_FILE, RECORDS_FILE, TRIALS_FILE, MANIFEST_FILE)
_TRIAL_LINE = TypeAdapter(tuple[str, str, Trial])
_WORKLOAD_LINE = TypeAdapter(tuple[str, str])
_log = logging.getLogger(__name__)


class Entry(Value):
    setup: str
    task: TaskInfo
    verdicts: tuple[FinishedSearch, ...]


class DatabaseManifest(Record):
    FORMAT = "tunemill-database"
    VERSION = 5

    target: Target | None
    """The target that `mode: eval` adopts."""
    setups: dict[str, Target]
    entries: tuple[Entry, ...]


class StoredRecord(NamedTuple):
    workload: str
    latency_us: float | None


@dataclass
class Contents:
    """A database's index in memory. The workloads and records themselves stay on disk."""

    target: Target | None = None
    setups: dict[str, Target] = field(default_factory=dict)
    histories: dict[tuple[str, str], History] = field(default_factory=dict)
    """By setup key and task id."""
    records: dict[str, StoredRecord] = field(default_factory=dict)
    payloads: dict[str, Span] = field(default_factory=dict)

    def plain_records(self) -> dict[str, list[str]]:
        """The ids of the records that belong to no trial of ours: by workload, fastest first."""
        ours = {identity for history in self.histories.values() for identity in history.trials}
        plain: dict[str, list[str]] = {}
        for identity in self.fastest_first(self.records.keys() - ours):
            plain.setdefault(self.records[identity].workload, []).append(identity)
        return plain

    def fastest_first(self, identities: Iterable[str]) -> list[str]:
        return sorted(identities, key=lambda id: (self.records[id].latency_us or math.inf, id))


def current_file(folder: Path, name: str) -> Path:
    """A file's path, or its new copy's if a writer died before it had renamed them all."""
    is_interrupted = _new_copy(folder, MANIFEST_FILE).exists()
    if is_interrupted and _new_copy(folder, name).exists():
        return _new_copy(folder, name)
    return folder / name


def is_database(folder: Path) -> bool:
    return any(current_file(folder, name).is_file() for name in _FILES)


def read_contents(folder: Path, winners_only: bool = False) -> Contents:
    """Everything undamaged in a folder, or just what compile needs. A missing folder is empty."""
    contents = Contents()
    if (path := current_file(folder, MANIFEST_FILE)).exists():
        manifest = DatabaseManifest.read(path)
        contents.target, contents.setups = manifest.target, dict(manifest.setups)
        for entry in manifest.entries:
            winners = {each.winner.id: each.winner for each in entry.verdicts if each.winner}
            history = History(entry.task, winners, list(entry.verdicts))
            contents.histories[entry.setup, entry.task.id] = history
        if not winners_only:
            _read_trials(current_file(folder, TRIALS_FILE), contents)
    _read_records(folder, contents, with_plain=not winners_only)
    for history in contents.histories.values():
        _forget_lost_records(history, contents)
    return contents


def write_contents(folder: Path, contents: Contents) -> None:
    """Equal contents give equal bytes, and a file that would not change is not touched.

    The caller holds the folder's lock, and has called `finish_writing` before reading it.
    """
    workloads = sorted({record.workload for record in contents.records.values()})
    workload_spans = (contents.payloads[identity] for identity in workloads)
    entries = tuple(
        Entry(setup=setup, task=history.task, verdicts=tuple(history.searches))
        for (setup, _), history in sorted(contents.histories.items())
    )
    setups = dict(sorted(contents.setups.items()))
    try:
        _write_lines(_new_copy(folder, WORKLOADS_FILE), read_spans(workload_spans))
        _write_lines(_new_copy(folder, RECORDS_FILE), _record_lines(contents, workloads))
        _write_lines(_new_copy(folder, TRIALS_FILE), _trial_lines(contents))
        manifest = DatabaseManifest(target=contents.target, setups=setups, entries=entries)
        manifest.write(_new_copy(folder, MANIFEST_FILE))
    except OSError as error:
        raise TunemillError(
            f"cannot write the database {folder}: {error.strerror}; it is unchanged, "
            "so mend that and run again"
        ) from None
    finally:
        finish_writing(folder)


def finish_writing(folder: Path) -> None:
    """Put the new files in place if all are whole, and remove them if not."""
    are_whole = _new_copy(folder, MANIFEST_FILE).exists()
    for name in _FILES:
        new, old = _new_copy(folder, name), folder / name
        if not new.exists():
            continue
        if are_whole and not (old.exists() and filecmp.cmp(new, old, shallow=False)):
            new.replace(old)
        else:
            new.unlink()


def _new_copy(folder: Path, name: str) -> Path:
    return folder / f".{name}.new"


def _write_lines(path: Path, lines: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(line + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


def _record_lines(contents: Contents, workloads: list[str]) -> Iterator[bytes]:
    number = {identity: index for index, identity in enumerate(workloads)}
    order = sorted((number[each.workload], identity) for identity, each in contents.records.items())
    payloads = read_spans(contents.payloads[identity] for _, identity in order)
    for (index, _), payload in zip(order, payloads, strict=True):
        yield b"[%d,%s]" % (index, payload)


def _trial_lines(contents: Contents) -> Iterator[bytes]:
    for (setup, task_id), history in sorted(contents.histories.items()):
        for trial in history.ordered_trials():
            yield _TRIAL_LINE.dump_json((setup, task_id, trial))


def _read_lines(path: Path, read_line: Callable[[int, bytes], None]) -> None:
    """Pass on each line that is not blank, stripped, with the offset of its first byte."""
    if not path.exists():
        return
    offset = damaged = 0
    with path.open("rb") as file:
        for line in file:
            offset += len(line)
            if rest := line.removeprefix(codecs.BOM_UTF8).lstrip():
                try:
                    read_line(offset - len(rest), rest.rstrip())
                except (ValueError, TypeError, KeyError, RecursionError):
                    damaged += 1
    if damaged:
        _log.warning("%s: %d damaged line(s) left out", path, damaged)


def _read_trials(path: Path, contents: Contents) -> None:
    def read_trial(_: int, line: bytes) -> None:
        setup, task_id, trial = _TRIAL_LINE.validate_json(line)
        contents.histories[setup, task_id].trials[trial.id] = trial

    _read_lines(path, read_trial)


def _read_records(folder: Path, contents: Contents, with_plain: bool) -> None:
    workloads_path = current_file(folder, WORKLOADS_FILE)
    records_path = current_file(folder, RECORDS_FILE)
    trials = {key: each for one in contents.histories.values() for key, each in one.trials.items()}
    # A record names its workload by line number, so a damaged line is counted too.
    numbers = itertools.count()
    workloads: dict[int, str] = {}

    def read_workload(offset: int, line: bytes) -> None:
        number = next(numbers)
        _WORKLOAD_LINE.validate_json(line)
        workloads[number] = workload_id(line)
        contents.payloads[workloads[number]] = Span(workloads_path, offset, len(line))

    def read_record(offset: int, line: bytes) -> None:
        start = line.index(b"[", 1)
        workload, payload = workloads[int(line[:start].strip(b"[, \t"))], line[start:-1].rstrip()
        identity = record_id(workload, payload)
        # A digest that matches a trial's proves the record whole, so only the others are parsed.
        trial = trials.get(identity)
        if trial or with_plain:
            latency_us = trial.latency_us if trial else _plain_latency_us(payload)
            contents.records[identity] = StoredRecord(workload, latency_us)
            contents.payloads[identity] = Span(records_path, offset + start, len(payload))

    _read_lines(workloads_path, read_workload)
    _read_lines(records_path, read_record)


def _plain_latency_us(record: bytes) -> float | None:
    (_instructions, _decisions), seconds, _target, _arguments = json.loads(record)
    return fmean(seconds) * 1e6 if seconds else None


def _forget_lost_records(history: History, contents: Contents) -> None:
    """Drop the trials whose records are gone, so that they are merged or measured again."""
    history.trials = {
        identity: trial
        for identity, trial in history.trials.items()
        if trial.status != "ok" or trial.pruned or identity in contents.records
    }
    history.searches = [
        each for each in history.searches if not each.winner or each.winner.id in contents.records
    ]
