import random

import pytest
import torch
from tvm import s_tir

import tunemill
from tunemill.compiler import stage
from tunemill.compiler.kernels import KERNELS_FILE, KernelList
from tunemill.compiler.selection import Selected
from tunemill.frontend.stage import import_module
from tunemill.schedules.spaces import design_space, workload
from tunemill.target import Cpu

# The spaces of AVX-512, AVX2 and Neon. LLVM builds any vector width for any processor.
CPUS = [(64, 32), (32, 16), (16, 32)]


class Function(torch.nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


@pytest.fixture
def check(tmp_path_factory, host_target, monkeypatch):
    """Compile `function(*parts, *inputs)`, compare it with PyTorch, and return its kernels.

    With a seed, the processor's shape, each variant and each schedule decision are drawn.
    """

    def run(function, *inputs, parts=(), seed=None, variant="", space="auto", rtol=2e-5):
        model, target = Function(function, parts).eval(), host_target
        if seed is not None:
            draw = random.Random(seed)
            width, registers = CPUS[seed % len(CPUS)]
            cpu = Cpu(vector_bytes=width, vector_registers=registers, threads=draw.choice([2, 3]))
            target = host_target.model_copy(update={"cpu": cpu})
            monkeypatch.setattr(
                stage, "select", lambda task, *_: drawn(task, target, draw, variant)
            )
        imported, bundle = (tmp_path_factory.mktemp(name) for name in ("imported", "bundle"))
        import_module(model, inputs, imported, check=False)
        stage.compile_bundle(imported, target, None, space, bundle)
        loaded = tunemill.load(bundle)
        assert loaded.manifest.fallback_ops == 0
        with torch.no_grad():
            expected = model(*inputs)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for ours, theirs in zip(loaded.run(inputs), expected, strict=True):
            scale = float(torch.nan_to_num(theirs.double(), 0, 0, 0).abs().max())
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol * scale, equal_nan=True)
        return KernelList.read(bundle / KERNELS_FILE).kernels

    return run


def drawn(task, target, draw, prefix):
    variant = draw.choice([v for v in task.variants if v.startswith(prefix)] or task.variants)
    space = design_space(task, variant, target)
    sch = s_tir.Schedule(workload(task, variant, target))
    space.apply(sch, {name: draw.randrange(len(values)) for name, values in space.knobs.items()})
    return Selected(task, variant, sch.mod["main"], tuned=False)


@pytest.fixture
def imported(tmp_path):
    def run(model, *inputs):
        folder = tmp_path / "imported"
        folder.mkdir()
        import_module(model.eval(), inputs, folder, check=False)
        return folder

    return run
