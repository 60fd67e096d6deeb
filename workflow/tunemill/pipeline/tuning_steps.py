"""The steps that all models of a target share: resolve, plan, tune and merge."""

import shutil
import time
from pathlib import Path

from tunemill.database.database import Database
from tunemill.errors import TunemillError
from tunemill.kernels.tasks import TaskList, TaskUse
from tunemill.outcome import Failure, Outcome
from tunemill.pipeline.execute import Step
from tunemill.pipeline.jobs import Job
from tunemill.pipeline.run import Run
from tunemill.pipeline.stale import limits_of
from tunemill.support import machine
from tunemill.support.machine_lock import busy_machine, quiet_machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.targets.instructions import check_runs_here, why_not_here
from tunemill.targets.target import Target
from tunemill.tune.plan import Plan, make_plan


def resolve_step(run: Run, target: str) -> Step:
    config = run.targets[target]

    @busy_machine()
    def work(out: Path) -> None:
        resolved = resolve(run, target)
        if config.rpc is not None:
            from tunemill.timing.rpc import connect

            connect(config.rpc)  # so that a missing tracker shows before any model is exported
        resolved.write(out)

    return Step(work, makes=run.layout.target(target))


def resolve(run: Run, target: str) -> Target:
    """In `eval` mode it is the target that was tuned for: any other would have other tasks."""
    import_tvm_without_torch()
    from tunemill.targets.resolve import resolve_target, threads_for

    config = run.targets[target]
    if run.tunes:
        return resolve_target(config)
    database = Database(run.layout.database(target))
    database.check_usable()
    tuned = database.tuned_target().model_copy(update={"name": target})
    if config.rpc is None:
        check_runs_here(tuned)
    threads = threads_for(config) if config.rpc is None else config.threads or tuned.threads
    return tuned.model_copy(update={"threads": threads})


def plan_step(run: Run) -> Step:
    layout = run.layout

    @busy_machine()
    def work(_: Path) -> None:
        # Were the run killed after this job, an old merge would pass for the merge of this plan.
        Job("merge").outcome(run).unlink(missing_ok=True)
        if layout.outcomes("tune").exists():
            shutil.rmtree(layout.outcomes("tune"))
        import_tvm_without_torch()
        for target in run.targets:
            resolved = Target.read(layout.target(target))
            task_lists = {
                model: _with_todays_variants(TaskList.read(layout.tasks(target, model)), resolved)
                for model in run.models
                if _extract_failure(run, target, model) is None
            }
            folders = layout.tuning(target), layout.database(target)
            make_plan(task_lists, resolved, run.config.tuning, *folders).write(layout.plan(target))

    return Step(work, updates=tuple(map(layout.plan, run.targets)))


def _with_todays_variants(extracted: TaskList, target: Target) -> TaskList:
    """The list may be an earlier release's."""
    from tunemill.backends.registry import variants_of
    from tunemill.backends.spaces import kernel_of

    uses = []
    for use in extracted.tasks:
        variants = variants_of(kernel_of(use.task), target)
        task = use.task.model_copy(update={"variants": variants})
        uses.append(TaskUse(task=task, calls=use.calls))
    return TaskList(tasks=tuple(uses))


def planned_batches(run: Run) -> list[Job]:
    return [
        Job("tune", target=target, batch=batch.id)
        for target in run.targets
        for batch in Plan.read(run.layout.plan(target)).batches
    ]


def tune_step(run: Run, target: str, batch_id: str) -> Step:
    layout, rpc = run.layout, run.targets[target].rpc

    def work(_: Path) -> None:
        batch = Plan.read(layout.plan(target)).batch(batch_id)
        resolved = Target.read(layout.target(target))
        if rpc is None and (obstacle := why_not_here(resolved)):
            raise TunemillError(
                f"target {target} {obstacle}, so it cannot be tuned here; give it an `rpc` "
                "device, or set tuning.trials to 0 to only build it"
            )
        if rpc is None and resolved.cpu and resolved.processor != machine.processor_name():
            raise TunemillError(
                f"target {target} was resolved on {resolved.processor}, and this job runs on "
                f"{machine.processor_name()}; tune on like nodes, or pass --forcerun resolve"
            )
        machine.set_threads(resolved.threads)
        machine.keep_blas_serial()
        times_here = rpc is None or rpc.is_loopback
        with quiet_machine() if times_here else busy_machine():
            started = time.monotonic()
            import_tvm_without_torch()
            from tunemill.tune.stage import tune

            folders = layout.tuning(target), layout.database(target)
            tune(batch, resolved, run.config.tuning, rpc, *folders, started=started)

    return Step(work, fails_as="fail_tune", echo=True)


def merge_step(run: Run) -> Step:
    layout = run.layout

    @busy_machine()
    def work(_: Path) -> None:
        from tunemill.database.merge import merge

        for target in run.targets:
            resolved = Target.read(layout.target(target))
            merge(layout.tuning(target), resolved, layout.database(target))
            _write_winners(run, resolved)

    folders = (*map(layout.database, run.targets), *map(layout.tuning, run.targets))
    return Step(work, updates=(*folders, layout.outcomes("winners")))


def _write_winners(run: Run, target: Target) -> None:
    """Tuning's outcome for each model. An unchanged one keeps its date, and so its bundle."""
    database = Database(run.layout.database(target.name))
    plan = Plan.read(run.layout.plan(target.name))
    failures = {}
    for batch in plan.batches:
        job = Job("tune", target=target.name, batch=batch.id)
        if failure := Outcome.read(job.outcome(run)).failure:
            failures.update(dict.fromkeys(batch.task_ids, failure))

    for model in run.models:
        task_ids = plan.models.get(model, ()) if run.uses_database else ()
        faults = (
            failures.get(task) or _task_failure(run, database, target, task) for task in task_ids
        )
        failure = _extract_failure(run, target.name, model) or next(filter(None, faults), None)
        outcome = Outcome(
            key=database.fingerprint(task_ids, target),
            failure=failure,
            limits=limits_of(run, Job("tune")) if failure else "",
        )
        path = Job("winners", target=target.name, model=model).outcome(run)
        if not _says_the_same(path, outcome):
            outcome.write(path)


def _says_the_same(path: Path, outcome: Outcome) -> bool:
    try:
        earlier = Outcome.read(path)
    except TunemillError:
        return False
    return earlier.model_copy(update={"finished_at": outcome.finished_at}) == outcome


def _extract_failure(run: Run, target: str, model: str) -> Failure | None:
    return Outcome.read(Job("extract", target=target, model=model).outcome(run)).failure


def _task_failure(run: Run, database: Database, target: Target, task: str) -> Failure | None:
    verdict = database.verdict(task, target)
    if verdict is None or not verdict.failure:
        return None
    batches = Plan.read(run.layout.plan(target.name)).batches
    tuned_in = [Job("tune", None, target.name, None, b.id) for b in batches if task in b.task_ids]
    log = (tuned_in or [Job("merge")])[0].log(run).relative_to(run.layout.root)
    reason = f"task {task}: {verdict.failure}"
    return Failure(stage="tune", status="fail_tune", reason=reason, log=str(log))
