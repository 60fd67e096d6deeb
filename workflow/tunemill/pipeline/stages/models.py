"""The stages that take one model from its source to its tasks."""

from pathlib import Path
from typing import Any

from tunemill.kernels.tasks import WORKLOAD_VERSION, TaskList
from tunemill.models.sources import SUITES
from tunemill.outcome import Outcome
from tunemill.pipeline.job import Job
from tunemill.support.machine_lock import busy_machine
from tunemill.support.quick_import import import_tvm_without_torch


class Export(Job):
    """Export a model, with its inputs and reference outputs."""

    STAGE = "export"
    ARGUMENTS = ("model",)
    VERSION = 3
    FAILS_AS = "fail_export"

    def settings(self) -> Any:
        model = self.run.models[self.model]
        suite = SUITES.get(model.entry.source)
        packages = ["torch", suite.package] if suite and suite.package else ["torch"]
        exported = model.model_dump(mode="json", include={"entry", "fingerprint"})
        return [exported, [self.run.versions[name] for name in packages]]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.export(self.model),)

    @busy_machine()
    def work(self, out: Path) -> None:
        from tunemill.export.stage import export
        from tunemill.models.build import pinned

        out.mkdir()
        export(pinned(self.run.models[self.model].entry), out)


class Import(Job):
    """Convert an exported model to Relax, and check it against PyTorch."""

    STAGE = "import"
    ARGUMENTS = ("model",)
    VERSION = 3
    FAILS_AS = "fail_import"

    def settings(self) -> Any:
        return self.run.versions["apache-tvm"]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.imported(self.model),)

    def upstream(self) -> tuple[Path, ...]:
        return (Export(self.run, self.model).outcome_file,)

    @busy_machine()
    def work(self, out: Path) -> None:
        import_tvm_without_torch()  # it is quicker before torch has loaded its libraries
        from tunemill.importer.stage import import_model

        out.mkdir()
        import_model(self.layout.export(self.model), out)


class Extract(Job):
    """Lower a model to a graph of kernels, and list its tuning tasks."""

    STAGE = "extract"
    ARGUMENTS = ("model", "target")
    VERSION = 3
    FAILS_AS = "fail_build"

    def settings(self) -> Any:
        return [self.run.config.tuning.space, WORKLOAD_VERSION]

    def artifacts(self) -> tuple[Path, ...]:
        names = self.target, self.model
        return self.layout.lowered(*names), self.layout.tasks(*names)

    def upstream(self) -> tuple[Path, ...]:
        return (Import(self.run, self.model).outcome_file,)

    @busy_machine()
    def work(self, lowered: Path, tasks: Path) -> None:
        import_tvm_without_torch()
        from tunemill.extract.stage import extract

        imported, space = self.layout.imported(self.model), self.run.config.tuning.space
        extract(imported, self.resolved_target(), space, lowered).write(tasks)

    def finish(self, outcome: Outcome) -> Outcome:
        if outcome.failure:
            TaskList(tasks=()).write(self.layout.tasks(self.target, self.model))
        return outcome

    def task_ids(self) -> tuple[str, ...]:
        tasks = TaskList.read(self.layout.tasks(self.target, self.model))
        return tuple(use.task.id for use in tasks.tasks)
