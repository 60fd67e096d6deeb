"""What the accuracy gate said of a bundle. It is kept inside, so that a copy carries it."""

from pathlib import Path

from pydantic import Field

from tunemill.bundle import verdict
from tunemill.bundle.files import CHECKS_FILE, MANIFEST_FILE
from tunemill.errors import Status, TunemillError
from tunemill.outcome import Outcome
from tunemill.paths import Layout
from tunemill.support.records import Record, Value, checksum


class Check(Value):
    """How a bundle's benchmark ended on one machine."""

    status: Status
    reason: str | None = None


class Checks(Record):
    """Compile writes it empty, and each benchmark adds its machine."""

    FORMAT, VERSION, IF_DAMAGED = verdict.FORMAT, verdict.VERSION, verdict.IF_DAMAGED

    manifest: str
    """The SHA-256 of the manifest, which stands for one build of the bundle."""
    machines: dict[str, Check] = Field(default_factory=dict)


def mark_never_checked(bundle: Path) -> None:
    Checks(manifest=checksum(bundle / MANIFEST_FILE)).write(bundle / CHECKS_FILE)


def record_check(bundle: Path, machine: str, check: Check) -> None:
    machines = (read_checks(bundle) or {}) | {machine: check}
    Checks(manifest=checksum(bundle / MANIFEST_FILE), machines=machines).write(bundle / CHECKS_FILE)


def read_checks(bundle: Path) -> dict[str, Check] | None:
    """By machine. None if the file is missing, damaged or another build's."""
    try:
        checks = Checks.read(bundle / CHECKS_FILE)
        return checks.machines if checks.manifest == checksum(bundle / MANIFEST_FILE) else None
    except (TunemillError, FileNotFoundError):
        return None


def checks_in_results(bundle: Path) -> dict[str, Check] | None:
    """The first release kept no checks in a bundle. Only its results folder knows of them."""
    folder = bundle.resolve()
    layout, target, model = Layout(folder.parent.parent.parent), folder.parent.name, folder.name
    compiled = layout.outcome("compile", target, model)
    if layout.bundle(target, model) != folder or not compiled.exists():
        return None
    built_at = Outcome.read(compiled).finished_at
    checks = {}
    for machine in sorted(each.name for each in layout.outcomes("benchmark").glob("*")):
        file = layout.outcome("benchmark", machine, target, model)
        if file.exists() and (outcome := Outcome.read(file)).finished_at >= built_at:
            checks[machine] = check_of(outcome)
    return checks


def check_of(benchmark: Outcome) -> Check:
    failure = benchmark.failure
    return Check(status=failure.status, reason=failure.reason) if failure else Check(status="pass")
