"""The tune stage: one batch of the plan becomes journals and result files."""

import logging
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tunemill.config.target import RpcConfig
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.history import TaskInfo
from tunemill.database.journal import Journal, journal_path
from tunemill.support.machine import physical_cores
from tunemill.targets.instructions import check_runs_here
from tunemill.targets.target import Target
from tunemill.tune.budget import Budget
from tunemill.tune.contexts import Shared
from tunemill.tune.plan import Batch
from tunemill.tune.results import TaskResult, result_path
from tunemill.tune.search import TaskSearch
from tunemill.tune.tuner import Tuner
from tunemill.tune.warm_start import WarmStart
from tunemill.tune.worker_pool import WorkerPool

# Timing is serial, so more builders than this would mostly wait.
_MOST_BUILDERS = 8

_log = logging.getLogger(__name__)


def tune(
    batch: Batch,
    target: Target,
    settings: TuningConfig,
    rpc: RpcConfig | None,
    folder: Path,
    database: Path,
    started: float | None = None,
) -> None:
    """Resume from the journals and spend the batch's budget. The caller keeps the machine quiet.

    `started` is the `time.monotonic()` from which start-up counts against `minutes`.
    """
    started = time.monotonic() if started is None else started
    if rpc is None:
        check_runs_here(target)
    settings = _usable_settings(settings, target)
    builders = min(physical_cores(), _MOST_BUILDERS)
    shared = Shared(target, settings, Database(database), builders)
    warm_start = WarmStart(shared.database.contents.histories.values())
    searches = []
    for planned in batch.tasks:
        journal = Journal(journal_path(folder, target, planned.task.id), TaskInfo.of(planned.task))
        searches.append(TaskSearch(planned, journal, warm_start, shared))
    with (
        tempfile.TemporaryDirectory(prefix="tunemill-tune-") as scratch,
        closing(WorkerPool(batch.tasks, target, settings, rpc, builders, Path(scratch))) as workers,
    ):
        workers.check_device()
        has_peak = settings.minutes is not None and target.cpu is not None and rpc is None
        peak_gflops = workers.time(None, "peak") if has_peak else None
        budget = Budget(searches, batch.allowances, settings, peak_gflops)
        tuner = Tuner(searches, budget, workers, settings, builders, started)
        for search, stop in zip(searches, tuner.search(), strict=True):
            search.conclude(stop, tuner.retime_best(search))
            result = TaskResult.of(search.journal.history)
            result.write(result_path(folder, target, search.task.id))
        tuner.report_progress()


def _usable_settings(settings: TuningConfig, target: Target) -> TuningConfig:
    kind = target.tvm["kind"]
    if not settings.cpu_flush or kind == "llvm":
        return settings
    _log.warning("warning: tuning.cpu_flush has no effect on a %s target; remove it", kind)
    return settings.model_copy(update={"cpu_flush": False})
