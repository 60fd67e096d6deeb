"""The last steps: gather what the jobs left for the report, and give the run its exit status."""

from collections.abc import Iterable
from pathlib import Path

from tunemill.config.base import suggest
from tunemill.database.database import Database
from tunemill.database.history import History
from tunemill.errors import Status, TunemillError
from tunemill.kernels.tasks import TaskList
from tunemill.models.sources import SOURCES
from tunemill.outcome import Outcome
from tunemill.pipeline.execute import Step
from tunemill.pipeline.jobs import Job, benchmarks_elsewhere, for_each_pair
from tunemill.pipeline.model_steps import records_in_use
from tunemill.pipeline.run import Run
from tunemill.report import inputs
from tunemill.support.machine_lock import busy_machine
from tunemill.support.text import one_line, some_of
from tunemill.targets.target import Target

_FAILURES_NAMED = 3
_RETRY = "mend what the reason names, or try again with --config retry_failed=true"
_ADVICE: dict[Status, str] = {
    "unchecked": "give the model weights and inputs whose outputs can tell right from wrong",
    "fail_accuracy": "see the reason and the benchmark's log",
    "timeout": "raise `limits`, or try again with --config retry_failed=true",
}
"""Where a retry is not the first thing to try. The accuracy gate would only repeat its verdict."""


def report_step(run: Run) -> Step:
    @busy_machine()
    def work(_: Path) -> None:
        from tunemill.report.stage import write_report

        write_report(_report_inputs(run), run.layout.report)

    return Step(work, updates=(run.layout.report,), echo=True)


def verdict_step(run: Run) -> Step:
    def work(_: Path) -> None:
        for pattern in run.config.unmatched_expected_failures(run.models):
            shown = one_line(pattern, 80)
            fix = suggest(shown, run.models, otherwise="use the names that the report gives")
            print(
                f"tunemill: warning: `expected_failures` has {shown!r}, which matches no model of "
                f"this run; {fix}"
            )
        last = ("benchmark", run.machine) if run.evaluates else ("winners", None)
        failed = [
            (job, failure)
            for job in for_each_pair(run, *last)
            if (failure := Outcome.read(job.outcome(run)).failure)
            and not run.config.expects_failure(str(job.model))
        ]
        for job, failure in failed:
            print(f"{job.model} on {job.target} ({failure.status}: {failure.reason})")
        if failed:
            names = some_of([str(job.model) for job, _ in failed], _FAILURES_NAMED)
            advice = _advice(failure.status for _, failure in failed)
            raise TunemillError(f"{len(failed)} did not pass ({names}); {advice}")

    return Step(work, echo=True)


def _advice(statuses: Iterable[Status]) -> str:
    by_advice: dict[str, list[str]] = {}
    for status in dict.fromkeys(statuses):
        by_advice.setdefault(_ADVICE.get(status, _RETRY), []).append(status)
    parts = [f"for {' and '.join(names)}, {advice}" for advice, names in by_advice.items()]
    return "; ".join([*parts, "or list them in expected_failures"])


def _report_inputs(run: Run) -> inputs.ReportInputs:
    targets = {name: Target.read(run.layout.target(name)) for name in run.targets}
    benchmarks = for_each_pair(run, "benchmark", run.machine)
    outdated, otherwise_tuned = set(), set()
    for job in benchmarks_elsewhere(run):
        outcome = Outcome.read(job.outcome(run))
        if outcome.key == job.key(run) and outcome.is_intact(run.layout.root):
            benchmarks.append(job)
            ours = records_in_use(run, str(job.model), str(job.target))
            if outcome.failure is None and outcome.records != ours:
                otherwise_tuned.add(job.machine)
        else:
            outdated.add(job.machine)
    subjects = [_subject(run, job, targets[str(job.target)]) for job in benchmarks]
    histories = _histories(run, targets, subjects)
    notes = [
        f"Results from {name} that were measured with other weights or settings are left out."
        for name in sorted(map(str, outdated))
    ]
    notes += [
        f"Results from {name} were built from other tuning records than this folder's."
        for name in sorted(map(str, otherwise_tuned))
    ]
    entries = (model.entry for model in run.models.values())
    notes += filter(None, (SOURCES[entry.source].assumption(entry) for entry in entries))
    if not run.tunes:
        notes += _missing_from_database(subjects, histories)
    return inputs.ReportInputs(
        results=run.layout.root,
        config=run.config.model_dump(mode="json"),
        subjects=subjects,
        trials=_trials(histories),
        exhausted=frozenset(pair for pair, history in histories.items() if history.is_exhausted()),
        uses_database=run.uses_database,
        notes=notes,
    )


def _missing_from_database(
    subjects: list[inputs.Subject], histories: dict[tuple[str, str], History]
) -> list[str]:
    missing = {
        (subject.model, subject.target)
        for subject in subjects
        if subject.tasks and not any((subject.target, task) in histories for task in subject.tasks)
    }
    return [
        f"Default schedules stand in for {some_of(sorted(m for m, t in missing if t == target))}: "
        f"the database of {target} holds no task of theirs."
        for target in sorted({target for _, target in missing})
    ]


def _subject(run: Run, job: Job, target: Target) -> inputs.Subject:
    layout, model, machine_name = run.layout, str(job.model), str(job.machine)
    measured = layout.benchmark(machine_name, target.name, model)
    bundle, tasks = layout.bundle(target.name, model), layout.tasks(target.name, model)
    is_own = machine_name == run.machine
    failure = None
    if not measured.exists() and (stop := Outcome.read(job.outcome(run)).failure):
        failure = inputs.Failure(stop.stage, stop.status, stop.reason, layout.root / stop.log)
    return inputs.Subject(
        model=model,
        target=target.name,
        machine=machine_name,
        threads=target.threads if is_own else None,
        failure=failure,
        benchmark=None if failure else measured,
        benchmark_log=job.log(run),
        # Another machine timed a bundle of its own making, which this one may have replaced.
        bundle=bundle if is_own and bundle.exists() else None,
        tasks=tuple(use.task.id for use in TaskList.read(tasks).tasks) if tasks.exists() else (),
        expected_to_fail=run.config.expects_failure(model),
    )


def _histories(
    run: Run, targets: dict[str, Target], subjects: list[inputs.Subject]
) -> dict[tuple[str, str], History]:
    databases = {name: Database(run.layout.database(name)) for name in targets}
    pairs = dict.fromkeys((subject.target, task) for subject in subjects for task in subject.tasks)
    return {
        (target, task): history
        for target, task in pairs
        if (history := databases[target].history(task, targets[target])) is not None
    }


def _trials(histories: dict[tuple[str, str], History]) -> list[inputs.Trial]:
    return [
        inputs.Trial(task, target, trial.status, trial.latency_us, trial.measured_at, trial.seconds)
        for (target, task), history in histories.items()
        for trial in history.ordered_trials()
    ]
