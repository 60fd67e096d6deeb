"""Whether a bundle passed the accuracy gate, as loading must know it: without pydantic."""

from pathlib import Path
from typing import Any

from tunemill.bundle.files import CHECKS_FILE, MANIFEST_FILE
from tunemill.bundle.integrity import manifest_fields
from tunemill.errors import TunemillError
from tunemill.support.versioned import checksum, damaged, read_fields

FORMAT, VERSION = "tunemill-checks", 1
IF_DAMAGED = "copy the bundle again, or run its benchmark"

_NEVER_CHECKED = (
    "was never checked against PyTorch, so its answers may be wrong; run its benchmark on a "
    "machine that can run it"
)
_MEANINGS = {
    "fail_accuracy": "gave wrong answers",
    "unchecked": "could not be told right from wrong",
    "skipped": "was not checked against PyTorch",
}


def why_not_passed(bundle: Path) -> str | None:
    """The end of a sentence about the bundle. None if it passed, or if nothing is known of it."""
    try:
        checks = _read(bundle)
    except (TunemillError, OSError) as error:
        return f"may not have passed the accuracy gate: {error}"
    if checks is None:
        return None
    if not checks:
        return _NEVER_CHECKED
    # A machine that could not run the bundle says nothing against another's pass.
    ran = {machine: check for machine, check in checks.items() if check[0] != "skipped"}
    faults = [
        f"{_MEANINGS.get(status, 'did not finish its benchmark')} on {machine} ({status}): {reason}"
        for machine, (status, reason) in (ran or checks).items()
        if status != "pass"
    ]
    return "; and ".join(faults) or None


def _read(bundle: Path) -> dict[str, tuple[str, Any]] | None:
    """Each machine's status and reason."""
    file = bundle / CHECKS_FILE
    if not file.exists():
        return _from_outcomes(bundle) if manifest_fields(bundle)[1] == 1 else None
    fields, _ = read_fields(file, FORMAT, VERSION, IF_DAMAGED)
    try:
        # The checks of another build, whose files this one was copied over, do not count.
        is_current = fields["manifest"] == checksum(bundle / MANIFEST_FILE)
        machines = fields.get("machines", {}) if is_current else {}
        return {name: (str(each["status"]), each.get("reason")) for name, each in machines.items()}
    except (LookupError, TypeError, AttributeError):
        raise damaged(file, FORMAT, IF_DAMAGED) from None


def _from_outcomes(bundle: Path) -> dict[str, tuple[str, Any]] | None:
    from tunemill.bundle.checks import checks_in_results

    checks = checks_in_results(bundle)
    return None if checks is None else {name: (x.status, x.reason) for name, x in checks.items()}
