"""One job, from its upstream outcomes to its own."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tunemill.errors import Status, TunemillError
from tunemill.outcome import Failure, Outcome, list_files
from tunemill.pipeline.jobs import Job
from tunemill.pipeline.run import Run, digest
from tunemill.pipeline.stale import limits_of, peers_of
from tunemill.pipeline.supervisor import Ending, supervise
from tunemill.support import machine
from tunemill.support.machine_lock import use_lock_folder
from tunemill.support.text import MEBIBYTE

# A disk this full has probably caused a failure, whatever the failure's own words say.
_NEARLY_FULL_BYTES = 16 * MEBIBYTE


@dataclass(frozen=True)
class Step:
    """How a job is done. `work` runs in a child process, and imports what it needs there."""

    work: Callable[[Path], None]
    """Gets the path at which to write `makes`."""
    makes: Path | None = None
    """A file or folder that is removed first, and then appears whole or not at all."""
    updates: tuple[Path, ...] = ()
    """What the work changes in place, by its own safe means."""
    changed_later: tuple[Path, ...] = ()
    """Files inside `makes` that later jobs write to, which does not make this job stale."""
    needs: tuple[Job, ...] = ()
    """If one of these failed, its failure is passed on and no work is done."""
    fails_as: Status | None = None
    """The row's status after an exception or a crash. None: the job itself fails."""
    check: Callable[[], None] | None = None
    """Judges what was made. Unlike a failure of the work, one here leaves it in place."""
    records: Callable[[], str] = str
    """Gives `Outcome.records`."""
    finish: Callable[[Outcome], None] | None = None
    """Runs in the parent, however the work ended, before the outcome is written."""
    echo: bool = False


def execute(run: Run, job: Job, step: Step) -> Outcome:
    use_lock_folder(run.config.lock_dir)
    with _scratch_folder(run, job) as scratch:
        job.outcome(run).unlink(missing_ok=True)
        if step.makes is not None and step.makes.exists():
            step.makes.rename(scratch / "old")
        upstream = (Outcome.read(needed.outcome(run)).failure for needed in step.needs)
        if failure := next(filter(None, upstream), None):
            outcome = Outcome(key=job.key(run), failure=failure)
        else:
            outcome = _work(run, job, step, scratch / "new")
            if step.finish is not None:
                step.finish(outcome)
        outcome.write(job.outcome(run))
    return outcome


def _work(run: Run, job: Job, step: Step, staging: Path) -> Outcome:
    def in_child() -> None:
        # Snakemake exports the job's share of --cores, which may be more than there are.
        budget = os.environ.get("OMP_NUM_THREADS", "")
        cores = machine.physical_cores()
        machine.set_threads(min(int(budget), cores) if budget.isdecimal() else cores)
        if job.stage != "benchmark":  # beside other jobs, spinning threads only take their time
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        logging.getLogger("tunemill").addHandler(logging.StreamHandler())
        logging.getLogger("tunemill").setLevel(logging.INFO)
        step.work(staging)
        if step.makes is not None:
            step.makes.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(step.makes)
        if step.check is not None:
            step.check()

    limits = run.config.limits
    memory_gb = limits.memory_gb if step.fails_as else None
    ending = supervise(in_child, job.log(run), limits.minutes(job.stage), memory_gb, step.echo)
    root = run.layout.root
    files = list_files(root, *filter(None, (step.makes, *step.updates)))
    return Outcome(
        key=job.key(run),
        failure=_failure(run, job, step, ending),
        files={name: size for name, size in files.items() if root / name not in step.changed_later},
        limits=limits_of(run, job),
        peers=peers_of(run, job),
        records=step.records(),
        seconds=round(ending.seconds, 2),
        peak_memory_mb=ending.peak_bytes // MEBIBYTE,
    )


def _failure(run: Run, job: Job, step: Step, ending: Ending) -> Failure | None:
    fault, log = ending.fault, job.log(run)
    if fault is None:
        return None
    if shutil.disk_usage(run.layout.root).free < _NEARLY_FULL_BYTES:
        raise TunemillError(f"the disk of {run.layout.root} is full; make room and run again")
    with log.open("a") as file:
        print(fault.reason, file=file)
    if fault.of_machine:
        raise TunemillError(fault.reason)
    if step.fails_as is None:
        raise TunemillError(f"{job} failed: {fault.reason}; see {log}")
    status = fault.status or step.fails_as
    print(f"{job}: {status}: {fault.reason} (see {log})", file=sys.stderr)
    relative_log = str(log.relative_to(run.layout.root))
    return Failure(stage=job.stage, status=status, reason=fault.reason, log=relative_log)


@contextmanager
def _scratch_folder(run: Run, job: Job) -> Iterator[Path]:
    """Always the same one for a job, so that what a killed attempt left is cleared by the next."""
    folder = run.layout.scratch / f"{job.stage}-{digest(job.names)}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A job lives on when only Snakemake is killed, and the next run may start its twin.
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder)
