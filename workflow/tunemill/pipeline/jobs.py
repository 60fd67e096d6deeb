"""The jobs of a run, and the settings that the result of each depends on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunemill.kernels.tasks import WORKLOAD_VERSION
from tunemill.models.sources import SUITES
from tunemill.pipeline.run import Run, digest

# Raise a stage's version when a change of code changes its results: older ones are then redone.
STAGE_VERSIONS = {
    "resolve": 1,
    "export": 3,
    "import": 3,
    "extract": 3,
    "plan": 1,
    "tune": 1,
    "merge": 1,
    "compile": 3,
    "untuned": 3,
    "benchmark": 1,
    "report": 2,
    "verdict": 1,
}


@dataclass(frozen=True)
class Job:
    """A stage, and as many of the other fields as that stage has jobs for."""

    stage: str
    machine: str | None = None
    target: str | None = None
    model: str | None = None
    batch: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.machine, self.target, self.model, self.batch)))

    def outcome(self, run: Run) -> Path:
        return run.layout.outcome(self.stage, *self.names)

    def log(self, run: Run) -> Path:
        return run.layout.log(self.stage, *self.names)

    def key(self, run: Run) -> str:
        return digest([STAGE_VERSIONS[self.stage], _SETTINGS[self.stage](run, self)])

    def __str__(self) -> str:
        return " ".join((self.stage, *self.names))


def jobs(run: Run) -> list[Job]:
    """Every job but the tuning batches, which only the plan knows."""
    found = [Job("resolve", target=target) for target in run.targets]
    found += [Job(stage, model=model) for stage in ("export", "import") for model in run.models]
    found += for_each_pair(run, "extract")
    if run.tunes:
        found += [Job("plan"), Job("merge")]
    if run.evaluates:
        found += for_each_pair(run, "compile")
        found += for_each_pair(run, "untuned") if run.builds_untuned else []
        found += for_each_pair(run, "benchmark", run.machine)
        found.append(Job("report"))
    return [*found, Job("verdict")]


def for_each_pair(run: Run, stage: str, machine: str | None = None) -> list[Job]:
    return [Job(stage, machine, target, model) for model in run.models for target in run.targets]


def benchmarks_elsewhere(run: Run) -> list[Job]:
    """The benchmarks of this run's models that other machines have left in the results."""
    machines = sorted(folder.name for folder in run.layout.outcomes("benchmark").glob("*"))
    return [
        job
        for machine in machines
        if machine != run.machine
        for job in for_each_pair(run, "benchmark", machine)
        if job.outcome(run).exists()
    ]


def _target_settings(run: Run, job: Job) -> Any:
    """Where the tracker stands changes no result."""
    target = run.targets[str(job.target)]
    return [target.target, target.threads, target.rpc and target.rpc.key]


def _resolve_settings(run: Run, job: Job) -> Any:
    place = [run.hardware, run.config.machine, run.versions["apache-tvm"]]
    return [_target_settings(run, job), place, run.databases.get(str(job.target))]


def _export_settings(run: Run, job: Job) -> Any:
    model = run.models[str(job.model)]
    suite = SUITES.get(model.entry.source)
    packages = ["torch", suite.package] if suite and suite.package else ["torch"]
    return [model.model_dump(mode="json"), [run.versions[name] for name in packages]]


def _plan_settings(run: Run, job: Job) -> Any:
    return [run.config.tuning.model_dump(mode="json"), sorted(run.models), sorted(run.targets)]


def _benchmark_settings(run: Run, job: Job) -> Any:
    """Nothing here names a folder or a machine, so that other machines' keys can be checked."""
    settings = run.config.benchmark.model_dump(mode="json")
    return [settings, run.models[str(job.model)].fingerprint, run.targets[str(job.target)].target]


def _report_settings(run: Run, job: Job) -> Any:
    config = run.config.model_dump(mode="json", exclude={"retry_failed"})
    elsewhere = [other.outcome(run).read_text() for other in benchmarks_elsewhere(run)]
    return [config, list(run.models), run.machine, elsewhere]


# A job is also redone after any job that it reads from, so settings need not repeat downstream.
_SETTINGS: dict[str, Callable[[Run, Job], Any]] = {
    "resolve": _resolve_settings,
    "export": _export_settings,
    "import": lambda run, job: run.versions["apache-tvm"],
    "extract": lambda run, job: [run.config.tuning.space, WORKLOAD_VERSION],
    "plan": _plan_settings,
    "tune": lambda run, job: None,
    "merge": lambda run, job: None,
    "compile": lambda run, job: [run.config.benchmark.executor, run.uses_database],
    "untuned": lambda run, job: run.config.benchmark.executor,
    "benchmark": _benchmark_settings,
    "report": _report_settings,
    "verdict": lambda run, job: [run.config.mode, run.config.expected_failures],
}
