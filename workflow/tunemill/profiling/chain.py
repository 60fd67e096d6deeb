"""The model of `tunemill overhead`: a chain of operators on one-element tensors."""

from pathlib import Path

import tvm
from tvm import relax

from tunemill.benchmark.runners.base import Job
from tunemill.bundle.manifest import library_file
from tunemill.bundle.weights import save_weights
from tunemill.compile.stage import extract_and_compile, write_bundle
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.export.stage import export
from tunemill.importer.segments import tvm_segments
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand
from tunemill.targets.target import Target
from tunemill.targets.tvm_target import tvm_target

# Both operands are inputs, so nothing can be worked out before the call.
_SOURCE = """import torch


class Chain(torch.nn.Module):
    def forward(self, x, y):
        for _ in range({length}):
            x = torch.{operator}(x, y)
        return x

    def get_example_inputs(self):
        return 1 + torch.rand(1), 1 + torch.rand(1) / {length}
"""


def build_chain(operator: str, length: int, target: Target, folder: Path) -> Job:
    """Export and compile the chain. Returns the job of the `tvm` runner."""
    job = Job.in_folder(folder, target)
    job.bundle_folder.mkdir(parents=True)
    (folder / "chain.py").write_text(_SOURCE.format(operator=operator, length=length))
    [entry] = expand([ModelSpec.model_validate("path:chain.py,class:Chain")], base=folder)
    export(entry, job.export)
    import_model(job.export, folder)
    if length == 1:
        extract_and_compile(folder, target, None, "auto", job.bundle_folder)
    else:
        _compile_unfused(folder, length, target, job.bundle_folder)
    return job


def _compile_unfused(imported: Path, length: int, target: Target, bundle: Path) -> None:
    """The compile stage would fuse the chain into one kernel, leaving no launches to measure."""
    [segment] = tvm_segments(imported)
    passes = [relax.transform.LegalizeOps(), relax.transform.BundleModelParams()]
    module = tvm.transform.Sequential(passes)(segment.module())
    launches = sum(
        isinstance(binding.value, tvm.ir.Call)
        for block in module["main"].body.blocks
        for binding in block.bindings
    )
    if launches < length:
        raise TunemillError(
            f"{length} operators were folded into {launches}; choose another operator"
        )
    executable = relax.build(module, tvm_target(target))
    executable.export_library(str(library_file(bundle, segment.name)))
    save_weights(bundle, segment.name, segment.weights())
    write_bundle(imported, bundle, target)
