"""A bundle's manifest: what the folder holds, what it needs, and whether it is whole."""

from importlib.metadata import version
from pathlib import Path

from tunemill.bundle.files import MANIFEST_FILE
from tunemill.bundle.program import Program
from tunemill.errors import TunemillError
from tunemill.support.records import Record, checksum
from tunemill.targets.target import Target

MODEL_FILE = "model.pickle"
"""The model's Python code. Only a bundle made of TorchDynamo's subgraphs has it."""


class BundleManifest(Record):
    FORMAT = "tunemill-bundle"
    VERSION = 2
    IF_DAMAGED = "the bundle is damaged, so copy or compile it again"

    program: Program
    target: Target
    tvm_version: str
    checksums: dict[str, str]
    """The SHA-256 of every other file but `CHECKS_FILE`."""

    @property
    def fallback_ops(self) -> int:
        return len(self.program.fallbacks)


def library_file(bundle: Path, segment: str) -> Path:
    return bundle / f"{segment}.so"


def verify_bundle(bundle: Path) -> BundleManifest:
    """The manifest, once every file has been found to be as it was written."""
    if not (bundle / MANIFEST_FILE).is_file():
        raise TunemillError(
            f"{bundle} is not a bundle, as it has no {MANIFEST_FILE}; "
            "give the folder that the report's `bundle` column names"
        )
    manifest = BundleManifest.read(bundle / MANIFEST_FILE)
    for name, expected in manifest.checksums.items():
        file = bundle / name
        if not file.is_file() or checksum(file) != expected:
            fault = "does not match its checksum" if file.is_file() else "is missing"
            raise TunemillError(
                f"the bundle {bundle} is damaged: {name} {fault}; copy or compile it again"
            )
    installed = version("apache-tvm")
    # TVM changes its runtime's interface between minor versions.
    if manifest.tvm_version.split(".")[:2] != installed.split(".")[:2]:
        raise TunemillError(
            f"the bundle {bundle} was built with TVM {manifest.tvm_version} and {installed} is "
            "installed; install that version, or compile the bundle again"
        )
    return manifest
