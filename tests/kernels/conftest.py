import random

import pytest
import torch
from tvm import s_tir

import tunemill
from tunemill.backends.spaces import design_space, workload
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile import stage
from tunemill.compile.selection import Selected
from tunemill.importer.stage import import_module
from tunemill.targets.target import Cpu

# The spaces of AVX-512, AVX2 and Neon. LLVM builds any vector width for any processor.
CPUS = [(64, 32), (32, 16), (16, 32)]


class Function(torch.nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


@pytest.fixture
def build(tmp_path_factory, host_target):
    """Compile an imported model whole, and return the loaded bundle and its kernels.

    With a seed, the processor's shape, each variant and each schedule decision are drawn.
    """

    def run(imported, seed=None, variant="", space="auto", may_fall_back=False, out=None):
        target, bundle = host_target, out or tmp_path_factory.mktemp("bundle")
        with pytest.MonkeyPatch.context() as patch:
            if seed is not None:
                draw = random.Random(seed)
                width, registers = CPUS[seed % len(CPUS)]
                threads = draw.choice([2, 3])
                cpu = Cpu(vector_bytes=width, vector_registers=registers, threads=threads)
                target = host_target.model_copy(update={"cpu": cpu})
                patch.setattr(stage, "select", lambda task, *_: drawn(task, target, draw, variant))
            stage.extract_and_compile(imported, target, None, space, bundle)
        loaded, kernels = tunemill.load(bundle), KernelList.read(bundle / KERNELS_FILE).kernels
        assert loaded.manifest.fallback_ops == 0, loaded.manifest
        assert may_fall_back or not [kernel.fallback for kernel in kernels if kernel.fallback]
        return loaded, kernels

    return run


@pytest.fixture
def check(imported, build):
    """Compile `function(*parts, *inputs)`, compare it with PyTorch, and return its kernels."""

    def run(function, *inputs, parts=(), rtol=2e-5, **options):
        model = Function(function, parts)
        loaded, kernels = build(imported(model, *inputs), **options)
        with torch.no_grad():
            expected = model(*inputs)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for ours, theirs in zip(loaded.run(inputs), expected, strict=True):
            scale = float(torch.nan_to_num(theirs.double(), 0, 0, 0).abs().max())
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol * scale, equal_nan=True)
        return kernels

    return run


def drawn(task, target, draw, prefix):
    variant = draw.choice([v for v in task.variants if v.startswith(prefix)] or task.variants)
    space = design_space(task, variant, target)
    sch = s_tir.Schedule(workload(task, variant, target))
    space.apply(sch, {name: draw.randrange(len(values)) for name, values in space.knobs.items()})
    function = space.implementation.with_nonfinite_fallback(sch.mod["main"])
    return Selected(task, space.implementation, function, tuned=False)


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    def run(model, *inputs):
        folder = tmp_path_factory.mktemp("imported")
        import_module(model.eval(), inputs, folder, check=False)
        return folder

    return run
