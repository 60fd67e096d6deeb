"""Reading a database. TVM is imported only where a MetaSchedule object is returned."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tunemill.database import payloads, store
from tunemill.database.history import FinishedSearch, History, setup_key, time_ratio
from tunemill.errors import ModelError, TunemillError
from tunemill.kernels.tasks import Alternative, Task
from tunemill.kernels.variant import Variant
from tunemill.support.records import digest
from tunemill.support.text import one_line
from tunemill.targets.target import Target

_HOW_TO_FILL = "run with `mode: tune` or `mode: all` first, or copy a tuned database folder there"
_WORTH_TAKING = 0.99
"""An alternative's time, as a multiple of the default's. A smaller gain is within the noise."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Winner:
    variant: str
    record: Any
    """A MetaSchedule `TuningRecord`. Its trace applies to the variant's workload."""
    latency_us: float

    @property
    def trace(self) -> Any:
        """As JSON."""
        return json.loads(payloads.encode(self.record.as_json()))[0]


class Database:
    """A database folder as it was when first read. A missing folder is an empty database."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._hashes: dict[str, int | None] = {}

    @cached_property
    def contents(self) -> store.Contents:
        return store.read_contents(self.folder)

    @cached_property
    def _winners_only(self) -> store.Contents:
        return store.read_contents(self.folder, winners_only=True)

    def history(self, task_id: str, target: Target) -> History | None:
        return self.contents.histories.get((setup_key(target), task_id))

    def _searched(self, task_id: str, target: Target) -> History | None:
        """With its searches, but without the trials that won none."""
        return self._winners_only.histories.get((setup_key(target), task_id))

    def best_search(self, task_id: str, target: Target) -> FinishedSearch | None:
        history = self._searched(task_id, target)
        return history.best_search() if history else None

    def faster(self, alternatives: Iterable[Alternative], target: Target) -> list[Alternative]:
        """Those to compile, the one that saves most first.

        One that was never timed is taken if only its side is tuned, as by an earlier release.
        """

        def is_tuned(task_id: str) -> bool:
            """It has a winner, which has passed the checks, or it had nothing to try."""
            search = self.best_search(task_id, target)
            if search is None or search.failure or search.winner:
                return bool(search and not search.failure)
            history = self.history(task_id, target)
            return search.stop == "exhausted" and not (history and history.trials)

        savings = {}
        for each in (each for each in alternatives if all(map(is_tuned, each.other))):
            ratio = time_ratio(each, (self._searched(id, target) for id in each.tasks))
            searches = [self.best_search(id, target) for id in each.default]
            if ratio is None and None in searches:
                savings[each] = 0.0
            elif ratio is not None and ratio < _WORTH_TAKING:
                savings[each] = (1 - ratio) * sum(s.latency_us or 0 for s in searches if s)
        return sorted(savings, key=lambda each: -savings[each])

    def best(self, task: Task, target: Target, variant: str | None = None) -> Winner | None:
        """The confirmed winner on this kind of machine, or the fastest finalist of `variant` if
        there is one. Raises if the task's tuning failed."""
        search = self.best_search(task.id, target)
        if search is not None and search.failure:
            raise ModelError("fail_tune", f"tuning {task.name} failed: {search.failure}")
        if search is None or search.winner is None:
            return None
        variant = variant or search.winner.variant
        if variant != search.winner.variant and (
            trial := self.finalists(task.id, target).get(variant)
        ):
            record = _load_record(self.folder, self.contents, trial)
            return Winner(variant, record, search.finalists[trial])
        record = _load_record(self.folder, self._winners_only, search.winner.id)
        return Winner(search.winner.variant, record, search.finalists[search.winner.id])

    def finalists(self, task_id: str, target: Target) -> dict[str, str]:
        """By variant, the fastest trial that the best search confirmed and that has a record."""
        search, history = self.best_search(task_id, target), self.history(task_id, target)
        if search is None or history is None:
            return {}
        usable = search.finalists.keys() & history.trials.keys() & self.contents.records.keys()
        ranked = sorted(usable - history.rejected(), key=lambda id: (search.finalists[id], id))
        return {history.trials[id].variant: id for id in reversed(ranked)}

    def fingerprint(
        self, task_ids: Iterable[str], target: Target, alternatives: Iterable[Alternative] = ()
    ) -> str:
        """Changes when, and only when, `best` or `faster` would answer differently for these."""
        faster = self.faster(alternatives, target)
        answers: dict[str, str | None] = {str(at): each.key for at, each in enumerate(faster)}
        for task_id in (*task_ids, *(id for each in faster for id in each.other)):
            search = self.best_search(task_id, target)
            if search is not None and (search.winner or search.failure):
                answers[task_id] = search.winner.id if search.winner else search.failure
                if search.winner and not Variant.named(search.winner.variant).may_be_default:
                    # Compile may refuse it, and take the next finalist.
                    ranked = sorted(search.finalists, key=search.finalists.__getitem__)
                    answers[task_id] = " ".join(ranked)
        return digest(json.dumps(answers, sort_keys=True).encode())

    def tuned_target(self) -> Target:
        """The target that the database was tuned for. Raises if it has no usable record."""
        if not self.folder.is_dir():
            raise TunemillError(f"the database {self.folder} is missing; {_HOW_TO_FILL}")
        if not self._winners_only.records and not self.contents.records:
            raise TunemillError(f"the database {self.folder} is empty; {_HOW_TO_FILL}")
        target = self._winners_only.target
        if target is None:
            raise TunemillError(
                f"the database {self.folder} has no {store.MANIFEST_FILE} that names its target, "
                f"so its records are unconfirmed; {_HOW_TO_FILL}"
            )
        if not self._winners(target):
            raise TunemillError(
                f"the database {self.folder} is empty of confirmed records for its target "
                f"({target.processor}); {_HOW_TO_FILL}"
            )
        return target

    def check_usable(self) -> None:
        """Raise unless this TVM can load the winners of the database's own target."""
        _load_record(self.folder, self._winners_only, self._winners(self.tuned_target())[0])

    def foreign_records(self, workload: Any, target: Target) -> Iterator[Any]:
        """Records of a workload from other machines and plain databases, the fastest first.

        They are worth trying here. Their timings say nothing of this machine.
        """
        import tvm_ffi

        own, contents = setup_key(target), self.contents
        histories = contents.histories.items()
        ours = {trial for (setup, _), each in histories if setup == own for trial in each.trials}
        wanted = tvm_ffi.structural_hash(workload)
        matches = (
            identity
            for identity, record in contents.records.items()
            if identity not in ours and self._structural_hash(identity, record.workload) == wanted
        )
        for identity in contents.fastest_first(matches):
            yield _load_record(self.folder, contents, identity)

    def _structural_hash(self, record_id: str, workload: str) -> int | None:
        """Computed here, because the hash in the file may differ between machines."""
        import tvm_ffi

        if workload not in self._hashes:
            try:
                module = _load_record(self.folder, self.contents, record_id).workload.mod
                self._hashes[workload] = tvm_ffi.structural_hash(module)
            except TunemillError as error:
                _log.warning("some records are not tried: %s", error)
                self._hashes[workload] = None
        return self._hashes[workload]

    def _winners(self, target: Target) -> list[str]:
        own = setup_key(target)
        histories = self._winners_only.histories.items()
        winners = (history.winner() for (setup, _), history in histories if setup == own)
        return [winner.id for winner in winners if winner]


def read_existing(folder: Path) -> store.Contents:
    """The contents of a folder that the user named as a database."""
    for name in (store.WORKLOADS_FILE, store.RECORDS_FILE):
        if not store.current_file(folder, name).is_file():
            raise TunemillError(
                f"{folder} is not a database, since it has no {name}; name a folder such as "
                "results/database/host"
            )
    return store.read_contents(folder)


def check_readable(folder: Path, contents: store.Contents) -> None:
    """Load one record of each workload, since TVM refuses a whole database for one bad record."""
    samples = {record.workload: identity for identity, record in contents.records.items()}
    for identity in samples.values():
        _load_record(folder, contents, identity)


def _load_record(folder: Path, contents: store.Contents, identity: str) -> Any:
    import tvm
    from tvm.s_tir.meta_schedule.database import TuningRecord, Workload

    from tunemill.database.intrinsics import load_intrinsics

    workload = json.loads(contents.payloads[contents.records[identity].workload].read())
    payload = contents.payloads[identity].read()
    record = json.loads(payload)
    try:
        if b"Tensorize" in payload:
            load_intrinsics(tvm.target.Target(record[2]))
        return TuningRecord.from_json(record, Workload.from_json(workload))
    except Exception as error:  # TVM raises a different class for each kind of mismatch
        raise TunemillError(
            f"TVM {tvm.__version__} cannot use the records in {folder} "
            f"({one_line(str(error))[:120]}); use the TVM that wrote them, or tune again"
        ) from None
