"""A bundle's manifest: what the folder holds, what it needs, and whether it is whole."""

from importlib.metadata import version
from pathlib import Path

from tunemill.bundle import integrity
from tunemill.bundle.files import MANIFEST_FILE
from tunemill.bundle.program import Program
from tunemill.errors import TunemillError
from tunemill.support.records import Record
from tunemill.targets.target import Target

MODEL_FILE = "model.pickle"
"""The model's Python code. Only a bundle made of TorchDynamo's subgraphs has it."""


class BundleManifest(Record):
    FORMAT, VERSION, IF_DAMAGED = integrity.FORMAT, integrity.VERSION, integrity.IF_DAMAGED

    program: Program
    target: Target
    tvm_version: str
    checksums: dict[str, str]
    """The SHA-256 of every other file but `CHECKS_FILE` and `C_FILES`."""

    @property
    def fallback_ops(self) -> int:
        return len(self.program.fallbacks)


def library_file(bundle: Path, segment: str) -> Path:
    return bundle / f"{segment}.so"


def verify_bundle(bundle: Path) -> BundleManifest:
    """The manifest, once every file has been found to be as it was written."""
    manifest = BundleManifest.from_fields(
        *integrity.manifest_fields(bundle), bundle / MANIFEST_FILE
    )
    integrity.verify_files(bundle, manifest.checksums)
    check_tvm_version(bundle, manifest)
    return manifest


def check_tvm_version(bundle: Path, manifest: BundleManifest) -> None:
    installed = version("apache-tvm")
    # TVM changes its runtime's interface between minor versions.
    if manifest.tvm_version.split(".")[:2] != installed.split(".")[:2]:
        raise TunemillError(
            f"the bundle {bundle} was built with TVM {manifest.tvm_version} and {installed} is "
            "installed; install that version, or compile the bundle again"
        )
