"""What the Snakefile does before its rules. All use of Snakemake's own state (9.27) is here."""

import fcntl
import math
import os
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from tunemill.config.load import load_config
from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE, DEFAULT_CONFIG, PACKAGE, Layout
from tunemill.pipeline.run import Run
from tunemill.pipeline.stale import stale_jobs
from tunemill.support.text import one_line

STATE = Path(".snakemake")

# What a job that times asks of a cluster, unless the target or the profile says otherwise.
_CLUSTER_TIMING_THREADS = 2


def start_run(workflow: Any) -> Run:
    """Read the config and tell Snakemake what is stale. Any fault ends the run with one line."""
    # No `configfile:` directive: it would merge the default config into the user's.
    files = workflow.overwrite_configfiles or [
        CONFIG_FILE if CONFIG_FILE.exists() else DEFAULT_CONFIG
    ]
    try:
        config = load_config(*map(Path, files), overrides=dict(workflow.config_settings.config))
        if not workflow.is_main_process:
            return Run.read(Layout(config.results).run)
        run = Run.start(config)
    except (TunemillError, OSError) as error:
        sys.exit(f"tunemill: {one_line(str(error), 2000)}")
    _clear_dead_locks(run)
    _force_stale(workflow, run)
    return run


def shell_prefix(workflow: Any, run: Run) -> str:
    """Defines the `tunemill` that rules call, which needs no activated environment. As `params`,
    these paths would make every job stale when the project or its environment moves."""
    option = shlex.quote(f"--run={run.layout.run}")
    prefix = f'set -euo pipefail; tunemill() {{ {_command(workflow)} "$@" {option}; }}; '
    return prefix.replace("{", "{{").replace("}", "}}")  # Snakemake formats it


def _command(workflow: Any) -> str:
    methods = {method.name for method in workflow.deployment_settings.deployment_method}
    if "CONDA" not in methods:
        return f"{shlex.quote(sys.executable)} -P -m tunemill"
    # The environments hold dependencies only. This folder shows them the package and nothing else.
    link = STATE / "tunemill" / "path" / "tunemill"
    if link.resolve() != PACKAGE.resolve():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(PACKAGE)
    return f"PYTHONPATH={shlex.quote(str(link.parent.absolute()))} python -P -m tunemill"


def one_core(workflow: Any) -> int:
    """The share of `--cores` that stands for a real core, so that jobs do not outnumber them."""
    if _on_cluster(workflow):
        return 1
    return math.ceil((workflow.resource_settings.cores or 1) / len(os.sched_getaffinity(0)))


def timing_threads(workflow: Any, run: Run, target: str) -> int:
    """Here the whole budget, so that nothing starts beside the job. On a cluster, the target's."""
    if _on_cluster(workflow):
        return run.targets[target].threads or _CLUSTER_TIMING_THREADS
    return int(workflow.resource_settings.cores or 1)


def _on_cluster(workflow: Any) -> bool:
    return workflow.resource_settings.nodes is not None or not workflow.is_main_process


def _force_stale(workflow: Any, run: Run) -> None:
    """Do what `--rerun-incomplete` does, and `--forcerun` for each stale job.

    A Snakefile cannot set either, as Snakemake reads them after it, so the DAG's setup is wrapped.
    """
    prepare_dag = workflow._prepare_dag

    def prepare_and_force(*args: Any, **kwargs: Any) -> None:
        workflow.dag_settings.force_incomplete = True
        prepare_dag(*args, **kwargs)
        stale = stale_jobs(run)
        workflow.dag.forcefiles.update(str(job.outcome(run)) for job in stale)
        reasons = Counter((job.stage, reason) for job, reason in stale.items())
        for (stage, reason), count in reasons.items():
            print(f"Stale: {stage} ({count}): {reason}", file=sys.stderr)

    workflow._prepare_dag = prepare_and_force


def _clear_dead_locks(run: Run) -> None:
    """Spare the user `--unlock` after a run was killed.

    Every run holds a shared lock that the kernel drops when it dies. If nobody holds it, then
    Snakemake's own lock files on these results are a dead run's.
    """
    (STATE / "tunemill").mkdir(parents=True, exist_ok=True)
    alive = os.open(STATE / "tunemill" / "alive.lock", os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pass  # another run is alive, and Snakemake decides whether the two collide
    else:
        for lock in (STATE / "locks").glob("*.lock"):
            if str(run.layout.root / "outcomes") in lock.read_text():
                lock.unlink()
    fcntl.flock(alive, fcntl.LOCK_SH)
