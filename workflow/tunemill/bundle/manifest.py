"""A bundle's manifest: what the folder holds, what it needs, and whether it is whole."""

import shutil
from importlib.metadata import version
from pathlib import Path

from tunemill.bundle.files import CHECKS_FILE, MANIFEST_FILE
from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.torch_code import code_file
from tunemill.bundle.weights import weight_files
from tunemill.errors import TunemillError
from tunemill.support.records import Record, checksum
from tunemill.targets.target import Target

MODEL_FILE = "model.pickle"
"""The model's Python code. Only a bundle made of TorchDynamo's subgraphs has it."""


class Manifest(Record):
    FORMAT = "tunemill-bundle"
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


def write_bundle(imported: Path, out: Path, target: Target) -> None:
    """Complete a folder that holds the compiled TVM segments."""
    program = Program.read(imported / PROGRAM_FILE)
    carried = [] if program.graph else [imported / MODEL_FILE]
    for step in program.steps:
        if step.kind != "tvm" and not program.dynamic:  # else compile has pooled them
            carried += weight_files(imported, step.name)
        if step.kind == "torch":
            carried.append(code_file(imported, step.name))
    out.mkdir(parents=True, exist_ok=True)
    for file in carried:
        shutil.copyfile(file, out / file.name)
    unlisted = (MANIFEST_FILE, CHECKS_FILE)
    files = sorted(file for file in out.iterdir() if file.is_file() and file.name not in unlisted)
    manifest = Manifest(
        program=program,
        target=target,
        tvm_version=version("apache-tvm"),
        checksums={file.name: checksum(file) for file in files if not file.name.startswith(".")},
    )
    manifest.write(out / MANIFEST_FILE)


def verify_bundle(bundle: Path) -> Manifest:
    """The manifest, once every file has been found to be as it was written."""
    if not (bundle / MANIFEST_FILE).is_file():
        raise TunemillError(
            f"{bundle} is not a bundle, as it has no {MANIFEST_FILE}; "
            "give the folder that the report's `bundle` column names"
        )
    manifest = Manifest.read(bundle / MANIFEST_FILE)
    for name, expected in manifest.checksums.items():
        file = bundle / name
        if not file.is_file() or checksum(file) != expected:
            fault = "does not match its checksum" if file.is_file() else "is missing"
            raise TunemillError(
                f"the bundle {bundle} is damaged: {name} {fault}; copy or compile it again"
            )
    installed = version("apache-tvm")
    if _release(manifest.tvm_version) != _release(installed):
        raise TunemillError(
            f"the bundle {bundle} was built with TVM {manifest.tvm_version} and {installed} is "
            "installed; install that version, or compile the bundle again"
        )
    return manifest


def _release(tvm_version: str) -> list[str]:
    """TVM changes its runtime's interface between minor versions."""
    return tvm_version.split(".")[:2]
