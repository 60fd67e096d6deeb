"""The stage that gathers what the other jobs left, and hands it to the report."""

from pathlib import Path
from typing import Any

from tunemill.database.database import Database
from tunemill.models.sources import SOURCES
from tunemill.outcome import is_made
from tunemill.pipeline.job import Job
from tunemill.pipeline.stages.bundles import Benchmark
from tunemill.pipeline.stages.collection import collect
from tunemill.pipeline.stages.expected_failures import is_expected, unmatched_warnings
from tunemill.pipeline.stages.models import Extract
from tunemill.pipeline.transfer import Transfer
from tunemill.report import inputs
from tunemill.support.machine_lock import busy_machine
from tunemill.support.text import some_of
from tunemill.targets.target import Target


class Report(Job):
    """Write the tables, the summary and the page."""

    STAGE = "report"
    VERSION = 5
    IS_LOCAL = True
    ECHO = True

    def settings(self) -> Any:
        config = self.run.config.model_dump(mode="json", exclude={"retry_failed"})
        elsewhere = [job.outcome_file.read_text() for job in self._benchmarks_elsewhere()]
        return [config, list(self.run.models), self.run.machine, elsewhere]

    def written_in_place(self) -> tuple[Path, ...]:
        return (self.layout.report,)

    def fetch(self, transfer: Transfer) -> None:
        collect(transfer)

    @busy_machine()
    def work(self) -> None:
        from tunemill.report.stage import write_report

        write_report(self._inputs(), self.layout.report)

    def _benchmarks_on(self, machine: str) -> list[Benchmark]:
        return [Benchmark(self.run, *pair, machine=machine) for pair in self.run.pairs]

    def _benchmarks_elsewhere(self) -> list[Benchmark]:
        """The benchmarks of this run's models that other machines have left in the results."""
        machines = {folder.name for folder in self.layout.outcomes(Benchmark.STAGE).glob("*")}
        others = sorted(machines - {self.run.machine})
        return [
            job for each in others for job in self._benchmarks_on(each) if job.outcome_file.exists()
        ]

    def _inputs(self) -> inputs.ReportInputs:
        run, benchmarks = self.run, self._benchmarks_on(self.run.machine)
        outdated, otherwise_tuned = set(), set()
        for job in self._benchmarks_elsewhere():
            outcome = job.outcome()
            if outcome.key == job.key() and outcome.is_intact(self.layout.root):
                benchmarks.append(job)
                if outcome.failure is None and outcome.records != job.records():
                    otherwise_tuned.add(job.machine)
            else:
                outdated.add(job.machine)
        subjects = [self._subject(job) for job in benchmarks]
        histories = self._histories(subjects)
        notes = [
            f"Results from {name} that were measured with other weights or settings are left out."
            for name in sorted(outdated)
        ]
        notes += [
            f"Results from {name} were built from other tuning records than this folder's."
            for name in sorted(otherwise_tuned)
        ]
        entries = (model.entry for model in run.models.values())
        notes += filter(None, (SOURCES[entry.source].assumption(entry) for entry in entries))
        if not run.tunes:
            notes += _missing_from_database(subjects, histories)
        return inputs.ReportInputs(
            results=self.layout.root,
            config=run.config.model_dump(mode="json"),
            subjects=subjects,
            histories=histories,
            uses_database=run.uses_database,
            notes=notes,
            config_warnings=list(unmatched_warnings(run)),
        )

    def _subject(self, job: Benchmark) -> inputs.Subject:
        bundle, is_own = self.layout.bundle(job.target, job.model), job.machine == self.run.machine
        failure = None if is_made(job.folder) else job.failure()
        model = self.run.models[job.model]
        listed = Extract(self.run, job.model, job.target).task_list()
        return inputs.Subject(
            model=model.shared_name,
            target=job.target,
            machine=job.machine,
            threads=job.resolved_target().threads if is_own else None,
            failure=failure,
            benchmark=None if failure else job.folder,
            benchmark_log=str(job.log_file.relative_to(self.layout.root)),
            # Another machine timed a bundle of its own making, which this one may have replaced.
            bundle=bundle if is_own and is_made(bundle) else None,
            tasks=tuple(use.task.id for use in listed.all_tasks),
            alternatives=listed.alternatives,
            expected_to_fail=is_expected(job),
            is_own=is_own,
            point=model.point,
            swept_target=self.run.config.swept_name(self.run.targets[job.target]),
        )

    def _histories(self, subjects: list[inputs.Subject]) -> inputs.Histories:
        targets = {name: Target.read(self.layout.target(name)) for name in self.run.targets}
        databases = {name: Database(self.layout.database(name)) for name in targets}
        pairs = dict.fromkeys((each.target, task) for each in subjects for task in each.tasks)
        return {
            (target, task): history
            for target, task in pairs
            if (history := databases[target].history(task, targets[target])) is not None
        }


def _missing_from_database(
    subjects: list[inputs.Subject], histories: inputs.Histories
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
