"""The stages that build a model's bundle and time it."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from tunemill.benchmark.measurement import read_measurements
from tunemill.bundle.checks import (
    Check,
    Checks,
    check_of,
    mark_never_checked,
    read_checks,
    record_check,
)
from tunemill.bundle.files import CHECKS_FILE, MANIFEST_FILE
from tunemill.database.database import Database
from tunemill.errors import ModelError
from tunemill.outcome import Outcome, is_made
from tunemill.pipeline.job import Job
from tunemill.pipeline.stages.examples import MakeExamples
from tunemill.pipeline.stages.models import Calibrate, Extract
from tunemill.pipeline.transfer import Transfer
from tunemill.support import machine
from tunemill.support.machine_lock import busy_machine
from tunemill.support.quick_import import import_tvm_without_torch
from tunemill.support.records import checksum


class Compile(Job):
    """Build a model's bundle from the database."""

    STAGE = "compile"
    ARGUMENTS = ("model", "target")
    VERSION = 5
    FAILS_AS = "fail_build"
    COLLECTED_BY = ("report",)

    @property
    def bundle(self) -> Path:
        return self.layout.bundle(self.target, self.model)

    @property
    def database(self) -> Path | None:
        return self.layout.database(self.target) if self.run.uses_database else None

    def settings(self) -> Any:
        config = self.run.config
        return [
            config.benchmark.executor,
            self.database is not None,
            *config.tuning.excluded_methods,
        ]

    def artifacts(self) -> tuple[Path, ...]:
        return (self.bundle,)

    def upstream(self) -> tuple[Path, ...]:
        extracted = Extract(self.run, self.model, self.target).outcome_file
        if self.run.tunes and self.database:
            return extracted, self.layout.winners(self.target, self.model)
        return (extracted,)

    def other_reason_to_rerun(self, outcome: Outcome) -> str | None:
        is_damaged = not outcome.failure and read_checks(self.bundle) is None
        return f"its {CHECKS_FILE} is gone or damaged" if is_damaged else None

    def fetch(self, transfer: Transfer) -> None:
        if self.database:
            transfer.fetch_database(self.target)

    @busy_machine()
    def work(self, out: Path) -> None:
        import_tvm_without_torch()
        from tunemill.compile.stage import compile_bundle

        out.mkdir()
        imported = self.layout.imported(self.model)
        lowered = self.layout.lowered(self.target, self.model)
        target, executor = self.resolved_target(), self.run.config.benchmark.executor
        calibration = Calibrate(self.run, self.model, self.target).calibration()
        excluded = self.run.config.tuning.excluded_methods
        compile_bundle(
            imported, lowered, target, self.database, out, executor, calibration, excluded=excluded
        )
        mark_never_checked(out)

    def finish(self, outcome: Outcome) -> Outcome:
        """Benchmarks write to the bundle's checks, which must not make it stale."""
        files = {name: f for name, f in outcome.files.items() if Path(name).name != CHECKS_FILE}
        return outcome.model_copy(update={"files": files})


class CompileUntuned(Compile):
    STAGE = "untuned"

    @property
    def bundle(self) -> Path:
        return self.layout.untuned_bundle(self.target, self.model)

    @property
    def database(self) -> None:
        return None


class Benchmark(Job):
    """Check a bundle's answers, then time it beside its peers."""

    STAGE = "benchmark"
    ARGUMENTS = ("model", "target")
    VERSION = 2
    FAILS_AS = "fail_run"
    COLLECTED_BY = ("report",)

    @property
    def folder(self) -> Path:
        return self.layout.benchmark(self.machine, self.target, self.model)

    def settings(self) -> Any:
        """Nothing here names a folder or a machine, so that other machines' keys can be checked."""
        run, model = self.run, self.run.models[self.model]
        benchmark = run.config.benchmark.model_dump(mode="json")
        settings: list[Any] = [benchmark, model.fingerprint, run.targets[self.target].target]
        if model.has_examples:
            keep = model.quality and model.quality.keep
            settings += [model.precision, keep, model.examples_fingerprint]
        return settings

    def artifacts(self) -> tuple[Path, ...]:
        return (self.folder,)

    def upstream(self) -> tuple[Path, ...]:
        compiled = Compile(self.run, self.model, self.target).outcome_file
        if self.run.models[self.model].has_examples:
            return compiled, MakeExamples(self.run, self.model).outcome_file
        return (compiled,)

    def other_reason_to_rerun(self, outcome: Outcome) -> str | None:
        if outcome.peers and outcome.peers != self._peers():
            return "a peer was installed or upgraded"
        if any(self.machine not in (read_checks(each) or ()) for each in self._bundles().values()):
            return "the bundle lacks this machine's check"
        return None

    def fetch(self, transfer: Transfer) -> None:
        transfer.fetch_export(self.model)
        transfer.fetch_users_files(self.model, "metric")
        transfer.fetch_database(self.target)
        transfer.storage.retrieve(self.layout.target(self.target))
        transfer.storage.retrieve(self.layout.tasks(self.target, self.model))

    def send(self, transfer: Transfer) -> None:
        for bundle in self._bundles().values():
            name = transfer.name("checks", self.machine) / bundle.relative_to(self.layout.root)
            transfer.storage.store(name / CHECKS_FILE, bundle / CHECKS_FILE)

    def work(self, out: Path) -> None:
        target, bundles = self.resolved_target(), self._bundles()
        model = self.run.models[self.model]
        machine.keep_to_like_cores(target.threads)
        machine.set_threads(min(target.threads, machine.usable_cpus()))
        from tunemill.benchmark.stage import benchmark

        out.mkdir()
        benchmark(
            self.layout.export(self.model),
            bundles["tvm"],
            bundles.get("tvm_untuned"),
            target,
            self.run.config.benchmark,
            self.run.targets[self.target].rpc,
            out,
            precision=model.precision,
            examples=self.layout.examples(self.model) if model.has_examples else None,
            quality=model.quality,
        )

    def check(self) -> None:
        if (tuned := self._worst_check("tvm")).status != "pass":
            raise ModelError(tuned.status, str(tuned.reason))

    def finish(self, outcome: Outcome) -> Outcome:
        with FileLock(self.layout.scratch / "checks.lock"):  # other machines write to them too
            for runner, bundle in self._bundles().items():
                result = self._worst_check(runner) if is_made(self.folder) else check_of(outcome)
                record_check(bundle, self.machine, result)
        return outcome.model_copy(update={"peers": self._peers(), "records": self.records()})

    def records(self) -> str:
        """A digest of the tuning records that this folder's bundle is built from."""
        if not self.run.uses_database:
            return ""
        listed = Extract(self.run, self.model, self.target).task_list()
        database = Database(self.layout.database(self.target))
        return database.fingerprint(listed.task_ids, self.resolved_target(), listed.alternatives)

    def _bundles(self) -> dict[str, Path]:
        bundles = {"tvm": self.layout.bundle(self.target, self.model)}
        if self.run.builds_untuned:
            bundles["tvm_untuned"] = self.layout.untuned_bundle(self.target, self.model)
        return {runner: bundle for runner, bundle in bundles.items() if is_made(bundle)}

    def _peers(self) -> dict[str, str | None]:
        """The peers that are packages of their own. A new torch exports the model again anyway."""
        versions, peers = self.run.versions, list(self.run.config.benchmark.runtimes)
        if self.run.models[self.model].precision == "int8" and "openvino" in peers:
            peers.append("nncf")
        return {each: versions[each] for each in peers if each in versions}

    def _worst_check(self, runner: str) -> Check:
        """Of a dynamic model's samples, a wrong one counts before any other that did not pass."""
        rows = (row for each in read_measurements(self.folder) for row in each.rows)
        worst = max(
            (row for row in rows if row.runner == runner),
            key=lambda row: (row.status == "fail_accuracy", row.status != "pass"),
        )
        return Check(status=worst.status, reason=worst.reason)


def collect_checks(transfer: Transfer) -> None:
    """A remote benchmark writes its check to its own copy of the bundle, and sends that file."""
    machine, root = transfer.run.machine, transfer.run.layout.root
    with transfer.scratch() as folder:
        transfer.storage.retrieve(transfer.name("checks", machine), folder / "checks")
        for file in (folder / "checks").rglob(CHECKS_FILE):
            sent, bundle = Checks.read(file), root / file.parent.relative_to(folder / "checks")
            manifest = bundle / MANIFEST_FILE
            if manifest.exists() and checksum(manifest) == sent.manifest:
                record_check(bundle, machine, sent.machines[machine])
