"""Removing from a database the records that compile would not use."""

from pathlib import Path

from tunemill.database.database import read_existing
from tunemill.database.history import History, setup_key
from tunemill.database.merge import editing
from tunemill.database.store import Contents
from tunemill.errors import TunemillError


def prune(database: Path, keep: int | None, other_machines: bool) -> int:
    """Keep each task's `keep` best records, and its winners. Returns how many were removed.

    A pruned trial stays listed, so that it is neither measured again nor merged back from its
    journal.
    """
    read_existing(database)
    with editing(database) as contents:
        before = len(contents.records)
        if other_machines:
            _drop_other_machines(database, contents)
        if keep is not None:
            _prune_plain_records(contents, keep)
            for history in contents.histories.values():
                _prune_history(contents, history, keep)
        return before - len(contents.records)


def _drop_other_machines(database: Path, contents: Contents) -> None:
    if contents.target is None:
        raise TunemillError(
            f"{database} has no target of its own, so --other-machines would empty it; use --keep"
        )
    own = setup_key(contents.target)
    contents.setups = {own: contents.setups[own]}
    contents.histories = {key: each for key, each in contents.histories.items() if key[0] == own}
    _prune_plain_records(contents, keep=0)


def _prune_plain_records(contents: Contents, keep: int) -> None:
    for identities in contents.plain_records().values():
        for identity in identities[keep:]:
            del contents.records[identity]


def _prune_history(contents: Contents, history: History, keep: int) -> None:
    winners = history.winner_ids()
    recorded = [trial for trial in history.trials.values() if trial.id in contents.records]
    recorded.sort(key=lambda trial: (trial.id not in winners, trial.steady_us, trial.id))
    for trial in recorded[max(keep, len(winners)) :]:
        history.trials[trial.id] = trial.model_copy(update={"pruned": True})
        del contents.records[trial.id]
