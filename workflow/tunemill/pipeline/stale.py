"""Which finished jobs no longer stand.

Snakemake sees an input that is newer than an output. Changed settings it sees only while
`.snakemake/` is kept, and a file gone from a folder never. Outcomes record both, and travel with
the results.
"""

from pathlib import Path

from tunemill.errors import TunemillError
from tunemill.kernels.tasks import schedules_digest
from tunemill.outcome import Outcome
from tunemill.pipeline.jobs import Job, for_each_pair, jobs
from tunemill.pipeline.run import Run
from tunemill.tune.plan import Plan


def stale_jobs(run: Run) -> dict[Job, str]:
    """Each job that has an outcome and must run again, with the reason."""
    stale = {job: reason for job in jobs(run) if (reason := why_stale(run, job))}
    # Only the plan knows which trials are missing, so any doubt about tuning goes back to it.
    if run.tunes and (doubt := stale.get(Job("merge")) or _why_tune_again(run)):
        stale.setdefault(Job("plan"), doubt)
    return stale


def why_stale(run: Run, job: Job) -> str | None:
    if not job.outcome(run).exists():
        return None
    try:
        outcome = Outcome.read(job.outcome(run))
    except TunemillError:
        return "its outcome cannot be read"
    if outcome.key != job.key(run):
        return "its settings or sources changed"
    if not outcome.is_intact(run.layout.root):
        return "a file that it wrote is gone or changed"
    if outcome.peers and outcome.peers != peers_of(run, job):
        return "a peer was installed or upgraded"
    if job.stage == "plan" and not all(_plan_is_current(run, target) for target in run.targets):
        return "the design spaces may have changed"
    return _why_retry(run, job, outcome)


def _plan_is_current(run: Run, target: str) -> bool:
    try:
        return Plan.read(run.layout.plan(target)).schedules == schedules_digest()
    except TunemillError:
        return False


def _why_retry(run: Run, job: Job, outcome: Outcome) -> str | None:
    if outcome.failure is None or outcome.failure.stage != job.stage:
        return None
    if run.config.retry_failed:
        return "it failed"
    return "it failed under other limits" if outcome.limits != limits_of(run, job) else None


def limits_of(run: Run, job: Job) -> str:
    limits = run.config.limits
    return f"minutes={limits.minutes(job.stage)} memory_gb={limits.memory_gb}"


def peers_of(run: Run, job: Job) -> dict[str, str | None]:
    """The peers that are packages of their own. A new torch exports the model again anyway."""
    runners = run.config.benchmark.against if job.stage == "benchmark" else ()
    return {runner: run.versions[runner] for runner in runners if runner in run.versions}


def _why_tune_again(run: Run) -> str | None:
    if not Job("merge").outcome(run).exists():
        return None
    paths = filter(Path.exists, (job.outcome(run) for job in for_each_pair(run, "winners")))
    reasons = (_why_retry(run, Job("tune"), Outcome.read(path)) for path in paths)
    return next(filter(None, reasons), None)
