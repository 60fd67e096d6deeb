"""Adding to a database: this machine's journals, and other databases."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from tunemill.database import store
from tunemill.database.database import check_readable, read_existing
from tunemill.database.history import History, setup_key
from tunemill.database.journal import SUFFIX, Journal, journal_folder
from tunemill.database.store import Contents, StoredRecord
from tunemill.errors import TunemillError
from tunemill.targets.target import Target


def merge(folder: Path, target: Target, database: Path) -> None:
    """Add this machine's journals to the database, which keeps all that it already has."""
    setup = setup_key(target)
    with editing(database) as contents:
        _add_setup(contents, target)
        for path in sorted(journal_folder(folder, target).glob(f"*{SUFFIX}")):
            journal = Journal.existing(path)
            if journal is not None:
                _add_journal(contents, setup, journal)
        # `mode: eval` adopts this target, so a run that tuned nothing must not replace it.
        tuned = {key for (key, _), history in contents.histories.items() if history.winner_ids()}
        if setup in tuned or contents.target is None or setup_key(contents.target) not in tuned:
            contents.target = target


def merge_in(database: Path, sources: Sequence[Path]) -> int:
    """Add other databases, ours or plain MetaSchedule ones. Returns how many records were new."""
    others = [read_existing(source) for source in sources]
    for source, other in zip(sources, others, strict=True):
        check_readable(source, other)
    with editing(database) as contents:
        before = len(contents.records)
        for other in others:
            _add_database(contents, other)
        if contents.target is None:
            contents.target = _likeliest_target(contents, others)
        return len(contents.records) - before


@contextmanager
def editing(database: Path) -> Iterator[Contents]:
    try:
        database.mkdir(parents=True, exist_ok=True)
        lock = FileLock(database / ".lock").acquire()
    except OSError as error:
        raise TunemillError(
            f"cannot write the database {database}: {error.strerror}; name a writable folder"
        ) from None
    with lock:
        store.finish_writing(database)
        contents = store.read_contents(database)
        yield contents
        store.write_contents(database, contents)


def _add_setup(contents: Contents, target: Target) -> None:
    # Users name the same setup differently, so keeping a name would make merge order matter.
    contents.setups[setup_key(target)] = target.model_copy(update={"name": ""})


def _history_for(contents: Contents, setup: str, other: History) -> History:
    history = contents.histories.setdefault((setup, other.task.id), History(other.task))
    history.task = min(history.task, other.task, key=lambda task: task.name)
    history.add_searches(other.searches)
    return history


def _add_journal(contents: Contents, setup: str, journal: Journal) -> None:
    history = _history_for(contents, setup, journal.history)
    winners = history.winner_ids()
    for trial in journal.history.trials.values():
        if trial.id in history.trials and trial.id not in winners:
            continue
        if trial.id in journal.payloads:
            history.trials[trial.id] = trial
            contents.records[trial.id] = StoredRecord(trial.workload, trial.latency_us)
            contents.payloads[trial.id] = journal.payloads[trial.id]
            contents.payloads.setdefault(trial.workload, journal.payloads[trial.workload])
        else:
            history.trials.setdefault(trial.id, trial)


def _add_database(contents: Contents, other: Contents) -> None:
    contents.records.update(other.records)
    contents.payloads.update(other.payloads)
    for target in other.setups.values():
        _add_setup(contents, target)
    for (setup, _), other_history in other.histories.items():
        history = _history_for(contents, setup, other_history)
        for trial in other_history.trials.values():
            if not trial.pruned or trial.id not in history.trials:
                history.trials[trial.id] = trial


def _likeliest_target(contents: Contents, others: Sequence[Contents]) -> Target | None:
    """A new database adopts the sources' target for which it has the most tasks."""
    tasks = Counter(setup for setup, _ in contents.histories)
    targets = [other.target for other in others if other.target]
    return max(
        targets, key=lambda each: (tasks[setup_key(each)], each.model_dump_json()), default=None
    )
