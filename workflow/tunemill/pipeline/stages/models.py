"""The stages that take one model from its source to its tasks."""

import os
from pathlib import Path
from typing import Any

from tunemill.extract.calibration import Calibration
from tunemill.kernels.tasks import WORKLOAD_VERSION, TaskList
from tunemill.models.sources import SUITES
from tunemill.outcome import Outcome
from tunemill.pipeline.job import Job
from tunemill.pipeline.transfer import Transfer
from tunemill.support.machine_lock import busy_machine
from tunemill.support.quick_import import import_tvm_without_torch


class Export(Job):
    """Export a model, with its inputs and reference outputs."""

    STAGE = "export"
    ARGUMENTS = ("model",)
    VERSION = 5
    FAILS_AS = "fail_export"

    def settings(self) -> Any:
        model = self.run.models[self.model]
        suite = SUITES.get(model.entry.source)
        packages = ["torch", suite.package] if suite and suite.package else ["torch"]
        packages += ["sentence-transformers"] if model.entry.embedding else []
        exported = model.model_dump(mode="json", include={"entry", "fingerprint"})
        return [exported, [self.run.versions[name] for name in packages]]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.export(self.model),)

    def fetch(self, transfer: Transfer) -> None:
        transfer.fetch_users_files(self.model, "model")

    @busy_machine()
    def work(self, out: Path) -> None:
        from tunemill.export.stage import export
        from tunemill.models.build import pinned

        out.mkdir()
        export(pinned(self.run.models[self.model].entry), out)
        if (transfer := Transfer.of(self.run)) and transfer.is_remote:
            transfer.restore_paths(out)


class Import(Job):
    """Convert an exported model to Relax, and check it against PyTorch."""

    STAGE = "import"
    ARGUMENTS = ("model",)
    VERSION = 4
    FAILS_AS = "fail_import"

    def settings(self) -> Any:
        return self.run.versions["apache-tvm"]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.imported(self.model),)

    def upstream(self) -> tuple[Path, ...]:
        return (Export(self.run, self.model).outcome_file,)

    def fetch(self, transfer: Transfer) -> None:
        transfer.fetch_export(self.model)

    @busy_machine()
    def work(self, out: Path) -> None:
        import_tvm_without_torch()  # it is quicker before torch has loaded its libraries
        from tunemill.importer.stage import import_model

        out.mkdir()
        import_model(self.layout.export(self.model), out)


class Calibrate(Job):
    """Choose each layer's number type, and the scales of its int8 inputs."""

    STAGE = "calibrate"
    ARGUMENTS = ("model", "target")
    VERSION = 3
    FAILS_AS = "fail_build"

    @property
    def is_needed(self) -> bool:
        """Any other model has no such job."""
        model = self.run.models[self.model]
        return model.precision != "float32" or model.entry.dtype == "bfloat16"

    @property
    def _uses_examples(self) -> bool:
        return self.run.models[self.model].precision != "float32"

    def settings(self) -> Any:
        model = self.run.models[self.model]
        keep = model.quality.keep if model.quality and self._uses_examples else None
        return [self.run.config.tuning.space, model.precision, keep]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.layout.calibration(self.target, self.model),)

    def upstream(self) -> tuple[Path, ...]:
        examples = [self.layout.outcome("examples", self.model)] if self._uses_examples else []
        return Import(self.run, self.model).outcome_file, *examples

    def fetch(self, transfer: Transfer) -> None:
        transfer.fetch_users_files(self.model, "metric")

    @busy_machine()
    def work(self, out: Path) -> None:
        import_tvm_without_torch()
        from tunemill.calibrate.stage import calibrate
        from tunemill.examples.store import Examples

        model = self.run.models[self.model]
        calibrate(
            self.layout.imported(self.model),
            self.resolved_target(),
            self.run.config.tuning.space,
            model.precision,
            Examples(self.layout.examples(self.model)) if self._uses_examples else None,
            model.quality,
            threads=int(os.environ["TVM_NUM_THREADS"]),
        ).write(out)

    def finish(self, outcome: Outcome) -> Outcome:
        if outcome.failure:
            Calibration().write(*self.artifacts())
        return outcome

    def calibration(self) -> Calibration | None:
        return Calibration.read(*self.artifacts()) if self.is_needed else None


class Extract(Job):
    """Lower a model to a graph of kernels, and list its tuning tasks."""

    STAGE = "extract"
    ARGUMENTS = ("model", "target")
    VERSION = 6
    FAILS_AS = "fail_build"

    @property
    def calibrate(self) -> Calibrate:
        return Calibrate(self.run, self.model, self.target)

    def settings(self) -> Any:
        """A model that is no longer calibrated has no newer input to make this job run."""
        calibrated = ["calibrated"] if self.calibrate.is_needed else []
        return [self.run.config.tuning.space, WORKLOAD_VERSION, *calibrated]

    def artifacts(self) -> tuple[Path, ...]:
        names = self.target, self.model
        return self.layout.lowered(*names), self.layout.tasks(*names)

    def upstream(self) -> tuple[Path, ...]:
        before = self.calibrate if self.calibrate.is_needed else Import(self.run, self.model)
        return (before.outcome_file,)

    @busy_machine()
    def work(self, lowered: Path, tasks: Path) -> None:
        import_tvm_without_torch()
        from tunemill.extract.stage import extract

        imported, space = self.layout.imported(self.model), self.run.config.tuning.space
        calibration = self.calibrate.calibration()
        extract(imported, self.resolved_target(), space, lowered, calibration).write(tasks)

    def finish(self, outcome: Outcome) -> Outcome:
        if outcome.failure:
            TaskList(tasks=()).write(self.layout.tasks(self.target, self.model))
        return outcome

    def task_list(self) -> TaskList:
        return TaskList.read(self.layout.tasks(self.target, self.model))
