"""What the Snakefile needs besides its rules. All use of Snakemake's `workflow` object is here."""

import math
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from snakemake.io import ancient

from tunemill.config.load import check_config, load_config
from tunemill.config.root import UNSAFE_IN_PATHS, Config
from tunemill.errors import TunemillError
from tunemill.paths import CONFIG_FILE, DEFAULT_CONFIG, PACKAGE
from tunemill.pipeline.command import REPORTS_TO, RUNS_IN
from tunemill.pipeline.run import COLLECTORS, Run, digest
from tunemill.pipeline.scope import narrow
from tunemill.pipeline.stages import job_of
from tunemill.support import machine
from tunemill.support.text import one_line

STATE = Path(".snakemake")

# What a job that times asks of a cluster, unless the target or the profile says otherwise.
_CLUSTER_TIMING_THREADS = 2

_launches: dict[tuple[int, Path], "Launch"] = {}
"""Snakemake reads a module's Snakefile again for each `use rule`."""


def start(workflow: Any, module_config: Mapping[str, Any]) -> "Launch":
    with _one_line_errors():
        config = _read_config(workflow, module_config)
        key = id(workflow), config.results
        if key not in _launches:
            _launches[key] = Launch(workflow, config)
        if workflow.is_main_process and _launches[key].configured.config != config:
            raise TunemillError(f"two modules write to {config.results}; give each its own results")
    return _launches[key]


def _read_config(workflow: Any, module_config: Mapping[str, Any]) -> Config:
    if not workflow.modifier.is_main_snakefile():
        config = check_config(dict(module_config))
        paths, results = workflow.modifier.path_modifier, f"{config.results}/"
        if paths.replace_prefix(results, "output") != results:
            raise TunemillError("a module's prefix cannot move the results; set `results` instead")
        return config
    # No `configfile:` directive: it would merge the default config into the user's.
    default = CONFIG_FILE if CONFIG_FILE.exists() else DEFAULT_CONFIG
    files = map(Path, workflow.overwrite_configfiles or [default])
    return load_config(*files, overrides=dict(workflow.config_settings.config))


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (TunemillError, OSError) as error:
        sys.exit(f"tunemill: {one_line(str(error), 2000)}")


class Launch:
    """One start of Snakemake. Its targets are known only once it calls the input functions."""

    def __init__(self, workflow: Any, config: Config) -> None:
        self._workflow = workflow
        self._run_file = STATE / "tunemill" / digest(os.path.relpath(config.results)) / "run.json"
        self._stale: dict[str, bool] = {}
        self._collectors: set[str] = set()
        if not workflow.is_main_process:  # a cluster job must not see a config edited since
            self.configured = Run.read(self._run_file)
            return
        self.configured = Run.start(config)
        self._is_alone = _lock(self._run_file.with_suffix(".lock").absolute())
        if self._is_alone:
            self.configured.write(self._run_file)
            _remove_locks_naming(config.results / "outcomes", self._run_file)

    @cached_property
    def run(self) -> Run:
        """The models and targets that were asked for. A real run takes the results folder here."""
        workflow, asked = self._workflow, self._workflow.dag_settings
        if not workflow.is_main_process:
            return self.configured
        if workflow.executor_plugin is not None and not workflow.dryrun:
            layout = self.configured.layout
            if not self._uses_conda:
                self.configured.check_cost_model()
            if not (self._is_alone and _lock(layout.scratch.absolute() / "run.lock")):
                raise TunemillError(f"another run is using {layout.root}; wait for it to end")
            self.configured.write(layout.run)
            print(f"{RUNS_IN}{layout.root}", file=sys.stderr)
        asked.force_incomplete = True  # as --rerun-incomplete does
        also = (name for name in {*asked.forcerun, *asked.until} if not self._has_wildcards(name))
        return narrow(self.configured, [*asked.targets, *also] if asked.targets else [])

    def settings_for(self, stage: str, wildcards: Any) -> Any:
        """Every job's input: the run's settings, which each start of Snakemake writes anew.

        The file is `ancient` for a job that is up to date, so Snakemake reruns only the others.
        """
        if self._workflow.is_main_process:
            with _one_line_errors():
                if self._is_stale(stage, dict(wildcards.items())):
                    return self._run_file
        return ancient(str(self._run_file))

    def _is_stale(self, stage: str, names: dict[str, str]) -> bool:
        # Snakemake builds the DAG from its targets back, so it meets a collector before the jobs
        # whose failures it collects.
        is_new_collector = stage in COLLECTORS and stage not in self._collectors
        if is_new_collector:
            self._collectors.add(stage)
        run = self.run.model_copy(update={"collectors": tuple(sorted(self._collectors))})
        asked = self._workflow.dag_settings
        if is_new_collector and stage == "report" and not (asked.until or asked.omit_from):
            print(f"{REPORTS_TO}{run.layout.report}", file=sys.stderr)
        if self._is_alone and (is_new_collector or not self._stale):
            run.write(self._run_file)
        job = job_of(run, stage, **names)
        if str(job) not in self._stale:
            if reason := job.why_stale():
                print(f"Stale: {job}: {reason}", file=sys.stderr)
                # An outcome from a machine whose clock is ahead would look newer than the settings.
                if self._is_alone and job.outcome_file.stat().st_mtime > run.started_at.timestamp():
                    os.utime(job.outcome_file, (1, 1))
            self._stale[str(job)] = bool(reason) or not job.outcome_file.exists()
        return self._stale[str(job)]

    def users_files(self, files: tuple[Path, ...]) -> list[Any]:
        """As inputs whose dates rerun nothing, unless another workflow's rule makes them."""
        started, inputs = self.configured.started_at.timestamp(), []
        for file in filter(Path.is_file, files):
            name = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)
            # Snakemake does not quote these characters, and fails on a date in the future.
            is_safe = name.isprintable() and UNSAFE_IN_PATHS.isdisjoint(name)
            if is_safe and file.stat().st_mtime <= started:
                is_output = any(rule.is_producer(name) for rule in self._workflow.rules)
                inputs.append(name if is_output else ancient(name))
        return inputs

    def command(self, wildcards: Any, input: Any) -> str:
        """`tunemill`, without an activated environment. Snakemake does not track a parameter that
        takes `input`, so moving the project or its environment makes no job stale."""
        if not self._uses_conda:
            return f"{shlex.quote(sys.executable)} -P -m tunemill"
        # The environments hold dependencies only. This folder adds the package and nothing else.
        link = STATE / "tunemill" / "path" / "tunemill"
        if link.resolve() != PACKAGE.resolve():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(PACKAGE)
        return f"PYTHONPATH={shlex.quote(str(link.parent.absolute()))} python -P -m tunemill"

    @property
    def one_core(self) -> int:
        """The share of `--cores` that stands for a real core, so that each job gets one."""
        cores = self._workflow.resource_settings.cores or 1
        return 1 if self._on_cluster else math.ceil(cores / machine.usable_cpus())

    def timing_threads(self, wildcards: Any) -> int:
        """All of `--cores`, so that no job starts beside it. On a cluster, the target's."""
        if self._on_cluster:
            return self.configured.targets[wildcards.target].threads or _CLUSTER_TIMING_THREADS
        return int(self._workflow.resource_settings.cores or 1)

    @property
    def _uses_conda(self) -> bool:
        methods = self._workflow.deployment_settings.deployment_method
        return "CONDA" in {method.name for method in methods}

    @property
    def _on_cluster(self) -> bool:
        workflow = self._workflow
        return workflow.resource_settings.nodes is not None or not workflow.is_main_process

    def _has_wildcards(self, name: str) -> bool:
        return self._workflow.is_rule(name) and self._workflow.get_rule(name).has_wildcards()


@cache
def _lock(file: Path) -> BaseFileLock | None:
    """Held until this process dies. None if another process has it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(file, thread_local=False).acquire(blocking=False).lock
    except Timeout:
        return None


def _remove_locks_naming(*paths: Path) -> None:
    """Spares the user `--unlock`. With no other run alive, these locks are a killed run's."""
    for file in (STATE / "locks").glob("*.lock"):
        lines = file.read_text().splitlines()
        if any(Path(line).is_relative_to(path) for line in lines for path in paths):
            file.unlink()
