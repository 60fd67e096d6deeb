"""Which of a bundle's kernels one call runs."""

from collections.abc import Sequence
from pathlib import Path

from tunemill.bundle.kernels import KERNELS_FILE, CompiledKernel, KernelList
from tunemill.bundle.manifest import MANIFEST_FILE, Manifest

InputShapes = Sequence[Sequence[int]]


def kernels_of_call(bundle: Path, shapes: InputShapes | None = None) -> list[CompiledKernel]:
    """A static bundle's are all it has. In a dynamic one, the inputs' `shapes` choose programs,
    which may run more than once; without them, it is the first sample's."""
    kernels = KernelList.read(bundle / KERNELS_FILE).kernels
    program = Manifest.read(bundle / MANIFEST_FILE).program
    if program.dynamic is None:
        return list(kernels)
    routes = program.dynamic.routes
    sizes = program.signature.sizes_of(shapes) if shapes else routes.capacities[0].sizes
    runs: dict[str, int] = {}
    for piece in routes.pieces(sizes):
        for step in program.dynamic.graphs[piece.program].steps:
            runs[step.name] = runs.get(step.name, 0) + piece.count
    return [
        kernel.model_copy(update={"calls": kernel.calls * runs[kernel.segment]})
        for kernel in kernels
        if kernel.segment in runs
    ]
