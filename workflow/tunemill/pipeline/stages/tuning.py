"""The stages that all models share: plan, tune and merge."""

import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from tunemill.database.database import Database
from tunemill.database.journal import SUFFIX, journal_folder
from tunemill.errors import TunemillError
from tunemill.kernels.tasks import TaskList, TaskUse, schedules_digest
from tunemill.kernels.variant import Variant
from tunemill.outcome import Failure, Outcome, list_files
from tunemill.pipeline.job import Job
from tunemill.pipeline.stages.models import Extract
from tunemill.pipeline.transfer import Transfer, TrialSender
from tunemill.support import machine
from tunemill.support.machine_lock import busy_machine, quiet_machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.support.text import warn
from tunemill.targets.instructions import why_not_here
from tunemill.targets.target import Target
from tunemill.tune.plan import Batch, Plan, make_plan


class MakePlan(Job):
    """Share out the budget, and put the tasks that need trials into batches."""

    STAGE = "plan"
    IS_LOCAL = True

    def settings(self) -> Any:
        run = self.run
        tuning = run.config.tuning.model_dump(mode="json")
        return [tuning, sorted(run.models), sorted(run.targets), schedules_digest()]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.plans,)

    def other_reason_to_rerun(self, outcome: Outcome) -> str | None:
        """Only the plan finds out which trials are missing, so it is redone for a stale merge."""
        merge, tune = Merge(self.run), Tune(self.run)
        if (reason := merge.why_stale()) or not merge.outcome_file.exists():
            return reason
        winners = (Outcome.read(self.layout.winners(t, model)) for model, t in self.run.pairs)
        return next(filter(None, map(tune.why_retry, winners)), None)

    @busy_machine()
    def work(self, out: Path) -> None:
        run, layout = self.run, self.layout
        # Were the run killed after this job, an old merge would pass for the merge of this plan.
        Merge(run).outcome_file.unlink(missing_ok=True)
        if layout.outcomes(Tune.STAGE).exists():
            shutil.rmtree(layout.outcomes(Tune.STAGE))
        import_tvm_without_torch()
        for target in run.targets:
            resolved = Target.read(layout.target(target))
            task_lists = {
                model: _with_todays_variants(
                    TaskList.read(layout.tasks(target, model)),
                    resolved,
                    run.config.tuning.excluded_methods,
                )
                for model in run.models
                if not Extract(run, model, target).failure()
            }
            folders = layout.tuning(target), layout.database(target)
            plan = make_plan(task_lists, resolved, run.config.tuning, *folders)
            plan.write(out / layout.plan(target).name)

    def send(self, transfer: Transfer) -> None:
        transfer.storage.remove(self.layout.outcomes(Tune.STAGE))
        for job in self.batches():
            job.send_journals(transfer)

    def batches(self) -> list["Tune"]:
        return [
            Tune(self.run, target=target, batch=batch.id)
            for target in self.run.targets
            for batch in Plan.read(self.layout.plan(target)).batches
        ]


def _with_todays_variants(
    extracted: TaskList, target: Target, excluded: Collection[str]
) -> TaskList:
    """The list may be an earlier release's."""
    from tunemill.backends.registry import variants_of
    from tunemill.backends.spaces import kernel_of

    def today(uses: tuple[TaskUse, ...]) -> Iterator[TaskUse]:
        for use in uses:
            names = variants_of(kernel_of(use.task), target)
            variants = tuple(name for name in names if Variant.named(name).method not in excluded)
            yield TaskUse(task=use.task.model_copy(update={"variants": variants}), calls=use.calls)

    tasks, others = tuple(today(extracted.tasks)), tuple(today(extracted.other_tasks))
    return extracted.model_copy(update={"tasks": tasks, "other_tasks": others})


class Tune(Job):
    """Tune one batch of tasks."""

    STAGE = "tune"
    ARGUMENTS = ("batch", "target")
    FAILS_AS = "fail_tune"
    ECHO = True

    def written_in_place(self) -> tuple[Path, ...]:
        folder = journal_folder(self.layout.tuning(self.target), self.resolved_target())
        return tuple(folder / f"{task}{SUFFIX}" for task in self._batch().task_ids)

    def _batch(self) -> Batch:
        return Plan.read(self.layout.plan(self.target)).batch(self.batch)

    def send_journals(self, transfer: Transfer) -> None:
        """From the results folder, for the job to resume from."""
        journals = filter(Path.exists, self.written_in_place())
        transfer.send_archive(self._archive(transfer), journals)

    def fetch(self, transfer: Transfer) -> None:
        transfer.fetch_strategy()
        transfer.fetch_database(self.target)
        transfer.fetch_archive(self._archive(transfer))
        transfer.fetch_trials(self.target, self.batch)  # of this job's earlier attempts

    def _archive(self, transfer: Transfer) -> Path:
        return transfer.name("journals", self.target, f"{self.batch}.tar")

    def _trial_sender(self) -> TrialSender | None:
        if (transfer := Transfer.of(self.run)) is None or not transfer.is_remote:
            return None
        return TrialSender(transfer, self.target, self.batch, self.written_in_place())

    def work(self) -> None:
        target, rpc = self.resolved_target(), self.run.targets[self.target].rpc
        if rpc is None and (obstacle := why_not_here(target)):
            raise TunemillError(
                f"target {self.target} {obstacle}, so it cannot be tuned here; give it an `rpc` "
                "device, or set tuning.trials to 0 to only build it"
            )
        if rpc is None and target.cpu and target.processor != machine.processor_name():
            raise TunemillError(
                f"target {self.target} was resolved on {target.processor}, and this job runs on "
                f"{machine.processor_name()}; tune on like nodes, or pass --forcerun resolve"
            )
        if rpc is None:
            if shortage := machine.thread_shortage(target.threads):
                warn(f"target {self.target} {shortage}")
            machine.keep_to_like_cores(target.threads)
        machine.set_threads(min(target.threads, machine.usable_cpus()))
        machine.keep_blas_serial()
        times_here = rpc is None or rpc.is_loopback
        with quiet_machine() if times_here else busy_machine():
            started = time.monotonic()
            import_tvm_without_torch()
            from tunemill.tune.stage import tune

            folders = self.layout.tuning(self.target), self.layout.database(self.target)
            settings, send = self.run.config.tuning, self._trial_sender()
            tune(self._batch(), target, settings, rpc, *folders, started, after_trial=send)


class Merge(Job):
    """Merge the trials into each target's database."""

    STAGE = "merge"
    IS_LOCAL = True

    def written_in_place(self) -> tuple[Path, ...]:
        layout, targets = self.layout, self.run.targets
        folders = *map(layout.database, targets), *map(layout.tuning, targets)
        return *folders, *(layout.winners(target, model) for model, target in self.run.pairs)

    def fetch(self, transfer: Transfer) -> None:
        collect_trials(transfer)

    def send(self, transfer: Transfer) -> None:
        send_winners(transfer)
        for target in self.run.targets:
            transfer.send_database(target)

    @busy_machine()
    def work(self) -> None:
        from tunemill.database.merge import merge

        for name in (target.name for target in self.run.config.targets):
            database, merged = self.layout.database(name), self.layout.merged(name)
            if name in self.run.targets:
                target = Target.read(self.layout.target(name))
                merge(self.layout.tuning(name), target, database)
                self._write_winners(target)
            merged.unlink(missing_ok=True)
            Outcome(key=self.key(), files=list_files(database, database)).write(merged)

    def _write_winners(self, target: Target) -> None:
        """Writes each model's outcome of tuning. One that is unchanged keeps its date, so that the
        model is not compiled again."""
        database = Database(self.layout.database(target.name))
        plan = Plan.read(self.layout.plan(target.name))
        jobs: dict[str, Job] = {
            task: Tune(self.run, target=target.name, batch=batch.id)
            for batch in plan.batches
            for task in batch.task_ids
        }
        failures = {job: job.failure() for job in set(jobs.values())}

        def failure_of(task: str) -> Failure | None:
            job, search = jobs.get(task, self), database.best_search(task, target)
            if failures.get(job) or search is None or not search.failure:
                return failures.get(job)
            log = str(job.log_file.relative_to(self.layout.root))
            reason = f"task {task}: {search.failure}"
            return Failure(stage=Tune.STAGE, status="fail_tune", reason=reason, log=log)

        for model in self.run.models:
            task_ids = plan.models.get(model, ()) if self.run.uses_database else ()
            alternatives = plan.alternatives.get(model, ()) if self.run.uses_database else ()
            failure = Extract(self.run, model, target.name).failure()
            failure = failure or next(filter(None, map(failure_of, task_ids)), None)
            limits = Tune(self.run).limits() if failure else ""
            key = database.fingerprint(task_ids, target, alternatives)
            outcome = Outcome(key=key, failure=failure, limits=limits)
            if not _says_the_same(self.layout.winners(target.name, model), outcome):
                outcome.write(self.layout.winners(target.name, model))


def collect_trials(transfer: Transfer) -> None:
    """Adds the remote jobs' trials to the journals, which then take their place in the storage."""
    run = transfer.run
    for target in run.targets:
        sent, plan = transfer.fetch_trials(target), run.layout.plan(target)
        if sent and plan.exists() and run.layout.target(target).exists():
            for batch in Plan.read(plan).batches:
                Tune(run, target=target, batch=batch.id).send_journals(transfer)
        for name in sent:
            transfer.storage.remove(name)


def send_winners(transfer: Transfer) -> None:
    """Only those that changed, since a newer one compiles its model again."""
    winners = transfer.run.layout.outcomes("winners")
    with transfer.scratch() as folder:
        transfer.storage.retrieve(winners, folder / "winners")
        for own in winners.rglob("[!.]*.json"):
            stored = folder / "winners" / own.relative_to(winners)
            if not stored.exists() or stored.read_bytes() != own.read_bytes():
                transfer.storage.store(own)


def _says_the_same(path: Path, outcome: Outcome) -> bool:
    try:
        earlier = Outcome.read(path)
    except TunemillError:
        return False
    return earlier.model_copy(update={"finished_at": outcome.finished_at}) == outcome
