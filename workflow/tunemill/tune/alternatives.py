"""Times a batch's alternatives beside the calls that they would replace."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np

from tunemill.kernels.tasks import Alternative, Task
from tunemill.tune.builder import BuiltKernel
from tunemill.tune.job import TuningJob
from tunemill.tune.plan import Batch
from tunemill.tune.worker_pool import WorkerPool
from tunemill.tune.workers import CandidateError

_log = logging.getLogger(__name__)


def build_best_known(task: Task, job: TuningJob, workers: WorkerPool) -> Future[BuiltKernel]:
    """The database's winner, or else the default schedule."""
    search = job.database.best_search(task.id, job.target)
    winner = job.database.best(task, job.target) if search and not search.failure else None
    variant, trace = (winner.variant, winner.trace) if winner else (task.variants[0], None)
    return workers.build(job.settings.timeout_seconds, task.id, variant, trace)


def time_alternatives(
    batch: Batch,
    builds: Mapping[str, Future[BuiltKernel]],
    workers: WorkerPool,
    rounds: int,
    timeout: float,
) -> dict[Alternative, float]:
    """`builds` is by task. An alternative that lacks a kernel is left out."""
    workers.finish_building()
    kernels = {id: each.result() for id, each in builds.items() if not each.exception()}
    ready = [each for each in batch.alternatives if kernels.keys() >= set(each.tasks)]
    if not ready:
        return {}
    models = [calls for calls in batch.calls.values() if any(call.only_in for call in calls)]
    timeout *= rounds * len(kernels)
    try:
        ratios = workers.time(timeout, "compare_in_models", models, kernels, ready, rounds)
    except CandidateError as error:
        _log.warning("the alternatives failed in the model, so each is timed alone: %s", error)
        ratios = {}
    for each in (each for each in ready if each not in ratios):
        try:
            samples = workers.time(timeout, "rotate", [kernels[id] for id in each.tasks], rounds)
        except CandidateError as error:
            _log.warning("a %s failed to run, and is not taken: %s", each.name, error)
            continue
        default, other = np.split(np.array(samples), [len(each.default)])
        ratios[each] = float(np.median(other.sum(axis=0) / default.sum(axis=0)))
    return ratios
