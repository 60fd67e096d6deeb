"""The steps that take one model from its source to its timings.

Stages are imported inside the work, which is to say in the child: most of them load torch or TVM.
"""

from functools import partial
from pathlib import Path

from filelock import FileLock

from tunemill.benchmark.measurement import read_measurements
from tunemill.bundle.checks import Check, check_of, mark_never_checked, record_check
from tunemill.bundle.files import CHECKS_FILE
from tunemill.database.database import Database
from tunemill.errors import ModelError
from tunemill.kernels.tasks import TaskList
from tunemill.outcome import Outcome
from tunemill.pipeline.execute import Step
from tunemill.pipeline.jobs import Job
from tunemill.pipeline.run import Run
from tunemill.support import machine
from tunemill.support.machine_lock import busy_machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.targets.target import Target


def export_step(run: Run, model: str) -> Step:
    @busy_machine()
    def work(out: Path) -> None:
        from tunemill.export.stage import export
        from tunemill.models.build import pinned

        out.mkdir()
        export(pinned(run.models[model].entry), out)

    return Step(work, makes=run.layout.export(model), fails_as="fail_export")


def import_step(run: Run, model: str) -> Step:
    @busy_machine()
    def work(out: Path) -> None:
        from tunemill.importer.stage import import_model

        out.mkdir()
        import_model(run.layout.export(model), out)

    needs = (Job("export", model=model),)
    return Step(work, makes=run.layout.imported(model), needs=needs, fails_as="fail_import")


def extract_step(run: Run, model: str, target: str) -> Step:
    lowered, tasks = run.layout.lowered(target, model), run.layout.tasks(target, model)

    @busy_machine()
    def work(out: Path) -> None:
        import_tvm_without_torch()
        from tunemill.extract.stage import extract

        resolved = Target.read(run.layout.target(target))
        extract(run.layout.imported(model), resolved, run.config.tuning.space, out).write(tasks)

    needs = (Job("import", model=model),)
    return Step(work, makes=lowered, updates=(tasks,), needs=needs, fails_as="fail_build")


def compile_step(run: Run, model: str, target: str, untuned: bool) -> Step:
    layout, config = run.layout, run.config
    database = layout.database(target) if run.uses_database and not untuned else None

    @busy_machine()
    def work(out: Path) -> None:
        import_tvm_without_torch()
        from tunemill.compile.stage import compile_bundle

        out.mkdir()
        resolved = Target.read(layout.target(target))
        folders = layout.imported(model), layout.lowered(target, model)
        compile_bundle(*folders, resolved, database, out, config.benchmark.executor)
        mark_never_checked(out)

    needs = [Job("extract", target=target, model=model)]
    if run.tunes and not untuned:
        needs.append(Job("winners", target=target, model=model))
    bundle = layout.untuned_bundle(target, model) if untuned else layout.bundle(target, model)
    return Step(
        work,
        makes=bundle,
        changed_later=(bundle / CHECKS_FILE,),
        needs=tuple(needs),
        fails_as="fail_build",
    )


def benchmark_step(run: Run, model: str, target: str) -> Step:
    layout = run.layout
    folder = layout.benchmark(run.machine, target, model)
    bundles = {"tvm": layout.bundle(target, model)}
    if run.builds_untuned and layout.untuned_bundle(target, model).exists():
        bundles["tvm_untuned"] = layout.untuned_bundle(target, model)

    def work(out: Path) -> None:
        resolved = Target.read(layout.target(target))
        machine.set_threads(resolved.threads)
        from tunemill.benchmark.stage import benchmark

        out.mkdir()
        benchmark(
            layout.export(model),
            bundles["tvm"],
            bundles.get("tvm_untuned"),
            resolved,
            run.config.benchmark,
            run.targets[target].rpc,
            out,
        )

    def check() -> None:
        if (tuned := _worst_check(folder, "tvm")).status != "pass":
            raise ModelError(tuned.status, str(tuned.reason))

    def finish(outcome: Outcome) -> None:
        with FileLock(layout.scratch / "checks.lock"):  # other machines write to the same file
            for runner, bundle in bundles.items():
                result = _worst_check(folder, runner) if folder.exists() else check_of(outcome)
                if bundle.exists():
                    record_check(bundle, run.machine, result)

    needs = (Job("compile", target=target, model=model),)
    records = partial(records_in_use, run, model, target)
    return Step(
        work,
        makes=folder,
        needs=needs,
        fails_as="fail_run",
        check=check,
        records=records,
        finish=finish,
    )


def _worst_check(benchmark: Path, runner: str) -> Check:
    """Of a dynamic model's samples, a wrong one counts before any other that did not pass."""
    rows = (row for each in read_measurements(benchmark) for row in each.rows)
    worst = max(
        (row for row in rows if row.runner == runner),
        key=lambda row: (row.status == "fail_accuracy", row.status != "pass"),
    )
    return Check(status=worst.status, reason=worst.reason)


def records_in_use(run: Run, model: str, target: str) -> str:
    """A digest of the winners that the model's bundle is built from. Empty for none."""
    tasks = run.layout.tasks(target, model)
    if not run.uses_database or not tasks.exists():
        return ""
    task_ids = (use.task.id for use in TaskList.read(tasks).tasks)
    resolved = Target.read(run.layout.target(target))
    return Database(run.layout.database(target)).fingerprint(task_ids, resolved)
