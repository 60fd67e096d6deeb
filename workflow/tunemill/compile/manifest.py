"""Completes a bundle: the files that need no compiling, and the manifest."""

import shutil
from importlib.metadata import version
from pathlib import Path

from tunemill.bundle.files import CHECKS_FILE, MANIFEST_FILE
from tunemill.bundle.manifest import MODEL_FILE, Manifest
from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.bundle.torch_code import code_file
from tunemill.bundle.weights import weight_files
from tunemill.support.records import checksum
from tunemill.targets.target import Target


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
