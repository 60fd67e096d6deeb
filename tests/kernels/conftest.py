import random

import pytest
import torch
from tvm import s_tir

import tunemill
from tunemill.backends.spaces import design_space
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.compile import stage
from tunemill.compile.selection import Selected, select
from tunemill.importer.stage import import_module
from tunemill.kernels.variant import Variant
from tunemill.targets.target import Cpu

# The spaces of AVX-512, AVX2 and Neon. LLVM builds any vector width for any processor.
CPUS = [(64, 32), (32, 16), (16, 32)]


class Function(torch.nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """The tensors here are so small that a second thread would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.fixture
def build(tmp_path_factory, host_target):
    """Compile an imported model whole, and return the loaded bundle and its kernels.

    A seed draws the processor. `random_schedules` then draws each variant and each knob too.
    `method` limits the variants to those of one method. `threads` are both built for and run on.
    The alternatives whose name is `alternative` are taken, and there must be one.
    """

    def run(
        imported,
        seed=None,
        random_schedules=False,
        method=None,
        space="auto",
        may_fall_back=False,
        out=None,
        features=(),
        threads=None,
        calibrate=lambda target: None,
        alternative=None,
    ):
        target, bundle = host_target, out or tmp_path_factory.mktemp("bundle")
        draw = random.Random(seed)
        if seed is not None:
            width, registers = CPUS[seed % len(CPUS)]
            count = threads or draw.choice([2, 3])
            cpu = Cpu(
                vector_bytes=width, vector_registers=registers, threads=count, features=features
            )
            target = host_target.model_copy(update={"cpu": cpu})

        def choose(task, *_):
            names = [name for name in task.variants if Variant.named(name).method == method]
            names = names or task.variants
            if random_schedules:
                return drawn(task, draw.choice(names), target, draw)
            return select(task, target, None, default=names[0])

        def take(graph, *_):
            offered = [each.alternative for each in graph.replacements]
            assert alternative in [each.name for each in offered]
            return graph.taking(each for each in offered if each.name == alternative)

        with pytest.MonkeyPatch.context() as patch:
            if alternative:
                patch.setattr(stage, "_fastest", take)
            if random_schedules or method:
                patch.setattr(stage, "select", choose)
            stage.extract_and_compile(
                imported, target, None, space, bundle, calibration=calibrate(target)
            )
        loaded = tunemill.load(bundle, threads)
        kernels = KernelList.read(bundle / KERNELS_FILE).kernels
        assert loaded.manifest.fallback_ops == 0, loaded.manifest
        assert may_fall_back or not [kernel.fallback for kernel in kernels if kernel.fallback]
        return loaded, kernels

    return run


@pytest.fixture
def check(imported, build):
    """Compile `function(*parts, *inputs)`, compare it with PyTorch, and return its kernels.

    With a seed, both the default schedules and random ones are compared.
    """

    def run(function, *inputs, parts=(), rtol=2e-5, **options):
        model = Function(function, parts)
        folder = imported(model, *inputs)
        with torch.no_grad():
            expected = model(*inputs)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for random_schedules in (False, True) if "seed" in options else (False,):
            loaded, kernels = build(folder, random_schedules=random_schedules, **options)
            for ours, theirs in zip(loaded.run(inputs), expected, strict=True):
                atol = rtol * float(torch.nan_to_num(theirs.double(), 0, 0, 0).abs().max())
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
        return kernels

    return run


def drawn(task, variant, target, draw):
    space = design_space(task, variant, target)
    sch = s_tir.Schedule(space.implementation.workload())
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


@pytest.fixture
def draw_schedule():
    return drawn
