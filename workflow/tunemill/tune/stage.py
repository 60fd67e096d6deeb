"""The tune stage: one batch of the plan becomes journals and result files."""

import logging
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from tunemill.config.target import RpcConfig
from tunemill.config.tuning import TuningConfig
from tunemill.database.database import Database
from tunemill.database.journal import Journal
from tunemill.support.machine import physical_cores
from tunemill.targets.instructions import check_runs_here
from tunemill.targets.target import Target
from tunemill.tune.budget import Budget
from tunemill.tune.job import TuningJob
from tunemill.tune.plan import Batch
from tunemill.tune.search import TaskSearch
from tunemill.tune.tuner import Tuner
from tunemill.tune.worker_pool import WorkerPool
from tunemill.tune.workers import WorkerSetup

# Timing is serial, so more builders than this would mostly wait.
_MAX_BUILDERS = 8

_log = logging.getLogger(__name__)


def tune(
    batch: Batch,
    target: Target,
    settings: TuningConfig,
    rpc: RpcConfig | None,
    folder: Path,
    database: Path,
    started: float | None = None,
    after_trial: Callable[[], None] | None = None,
) -> None:
    """Resume from the journals and spend the batch's budget. The caller keeps the machine quiet.

    `started` is the `time.monotonic()` from which start-up counts against `minutes`.
    `after_trial` is called whenever a journal has grown. Nothing is timed or charged meanwhile.
    """
    started = time.monotonic() if started is None else started
    if rpc is None:
        check_runs_here(target)
    if settings.cpu_flush and (kind := target.tvm["kind"]) != "llvm":
        _log.warning("warning: tuning.cpu_flush has no effect on a %s target; remove it", kind)
        settings = settings.model_copy(update={"cpu_flush": False})
    if settings.user_strategy and not all(each.task.has_design_space for each in batch.tasks):
        _log.warning("warning: TVM's own spaces have no knobs, so `evolutionary` searches them")
    builders = min(physical_cores(), _MAX_BUILDERS)
    job = TuningJob(target, settings, Database(database), builders)
    searches = [
        TaskSearch(each, Journal.of(folder, target, each.task), job) for each in batch.tasks
    ]
    tasks = {each.task.id: each for each in batch.tasks + batch.rivals}
    has_peak = settings.minutes is not None and target.cpu is not None and rpc is None
    with tempfile.TemporaryDirectory(prefix="tunemill-tune-") as scratch:
        setup = WorkerSetup(tasks, target, settings, rpc, Path(scratch))
        with closing(WorkerPool(setup, builders)) as workers:
            workers.check_device()
            measure_peak = partial(workers.time, None, "peak") if has_peak else None
            budget = Budget(searches, batch.allowances, settings, measure_peak, batch.alternatives)
            Tuner(job, budget, workers, started, after_trial).run(batch)
