"""Whole aarch64 bundles under QEMU, against PyTorch. Emulation proves numbers, never speed."""

import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tunemill.accuracy.gate import compare
from tunemill.backends.registry import FAMILIES, IMPLEMENTATIONS
from tunemill.backends.stock import StockOnGpu
from tunemill.benchmark.check import check
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.bundle.manifest import verify_bundle
from tunemill.calibrate.stage import calibrate
from tunemill.compile import stage
from tunemill.compile.selection import select
from tunemill.config.quality import QualityConfig
from tunemill.config.target import TargetConfig
from tunemill.examples.stage import make_examples
from tunemill.examples.store import Examples
from tunemill.importer.stage import import_model
from tunemill.kernels.variant import Variant
from tunemill.targets.resolve import resolve_target

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))),
    reason="it needs Debian's qemu-user and gcc-aarch64-linux-gnu",
)

# Ours and QEMU's: plain Neon, with int8 dot products, and with bfloat16 ones and SVE.
RASPBERRY_PI = "raspberry-pi/4b-aarch64"
PROCESSORS = {RASPBERRY_PI: "cortex-a72", "cortex-a76": "cortex-a76", "neoverse-v1": "max"}
FASTEST_ON = {"float32": RASPBERRY_PI, "int8": "cortex-a76", "bfloat16": "neoverse-v1"}
# Relative L2 errors, as in test_precision.py. float32 goes through the accuracy gate.
ERRORS = {"bfloat16": 0.01, "int8": 0.06}


def arm_target(processor):
    named = f"llvm -mtriple=aarch64-linux-gnu -mcpu={processor}"
    description = processor if processor == RASPBERRY_PI else named
    return resolve_target(TargetConfig(name="arm", target=description, threads=2))


def emulated(bundle, processor):
    """A function from flat inputs to flat outputs, through the bundle's own example.c."""
    link = ["-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([COMPILER, "example.c", *link, "-o", "example"], cwd=bundle, check=True)
    emulator = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[processor]]
    outputs = verify_bundle(bundle).program.signature.outputs

    def run(inputs):
        files = [bundle / f"tensor{index}.bin" for index in range(len(inputs) + len(outputs))]
        for array, file in zip(inputs, files, strict=False):
            np.asarray(array).tofile(file)
        command = [*emulator, "./example", ".", *files]
        done = subprocess.run(command, cwd=bundle, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        written = zip(files[len(inputs) :], outputs, strict=True)
        return [np.fromfile(file, each.dtype).reshape(each.shape) for file, each in written]

    return run


class Images(nn.Module):
    """Sizes that fill no vector and no tile evenly."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 18, 3, stride=2, padding=1)
        self.plain = nn.Conv2d(18, 21, 3, padding=1)
        self.expand = nn.Conv2d(21, 70, 1)
        self.depthwise = nn.Conv2d(70, 70, 3, padding=1, groups=70)
        self.inputs = (torch.randn(1, 3, 25, 21),)

    def forward(self, x):
        x = self.plain(F.max_pool2d(self.stem(x).relu(), 2, 1)).relu()
        return (self.depthwise(F.relu6(self.expand(x))).movedim(1, 3),)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(200, 42), nn.LayerNorm(42)
        self.heads, self.mix = nn.Linear(42, 126), nn.Linear(42, 37)
        self.inputs = (torch.randint(200, (2, 19)),)

    def forward(self, tokens):
        x = self.norm(self.words(tokens))
        q, k, v = self.heads(x).unflatten(-1, (3, 2, 21)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return F.gelu(self.mix(attended + x)), x.mT.tanh()


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.rnn = nn.ConvTranspose2d(5, 12, 3, 2), nn.LSTM(12, 7, bidirectional=True)
        self.grouped = nn.Conv2d(12, 12, 3, padding=1, groups=3)
        self.inputs = (torch.randn(1, 5, 3, 4), torch.randint(7, (7,)))

    def forward(self, x, rows):
        steps = self.rnn(self.grouped(self.up(x))[0].permute(1, 2, 0))[0]
        return steps.index_add(0, rows, steps.sin()), steps.topk(3).values


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 9, 7, 2, 3), nn.Conv2d(9, 14, 3, 2, 1)
        self.norm, self.up = nn.LayerNorm(14), nn.Linear(14, 256)
        self.wide, self.inputs = nn.Linear(256, 256), (torch.randn(1, 3, 35, 33),)

    def forward(self, x):
        x = self.down(self.stem(x).relu()).movedim(1, 3)
        return (self.wide(self.up(self.norm(x)).relu()),)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.inputs = nn.Linear(13, 11), (torch.randn(5, 13),)

    def forward(self, x):
        return (self.layer(x).softmax(-1),)


# The model, its precision, the space, and the implementations that its bundle must hold in that
# precision. A kernel that has a variant of another method than `direct` is built with it.
CASES = [
    (Images, "float32", "auto", "DirectConvolution WinogradConvolution CpuWindow CpuExpansion"),
    (Images, "bfloat16", "auto", "DirectConvolution WinogradConvolution CpuExpansion"),
    (Images, "int8", "auto", "DirectConvolution CpuExpansion"),
    (Tokens, "float32", "auto", "CpuProduct CpuAttention CpuRows CpuGeneric CpuPointwise"),
    (Tokens, "bfloat16", "auto", "CpuProduct Bfloat16Attention"),
    (Tokens, "int8", "auto", "CpuProduct"),
    (Signals, "float32", "auto", "RotatedGroups CpuGather CpuRecurrence CpuIndexed"),
    (Trunk, "float32", "auto", "PhasedWinograd StridedWinograd CpuChained StrassenProduct"),
    (Dense, "float32", "stock", "StockOnCpu"),
]


def test_every_family_and_precision_has_a_case():
    on_cpus = [each for each in IMPLEMENTATIONS if each is not StockOnGpu]
    assert {each.KERNEL.FAMILY for each in on_cpus} == set(FAMILIES)
    needed = {(each.__name__, precision) for each in on_cpus for precision in each.PRECISIONS}
    assert needed == {(name, kind) for _, kind, _, names in CASES for name in names.split()}


@needs_qemu
@pytest.mark.parametrize(
    ("make", "precision", "space", "names", "processor", "seed"),
    [
        pytest.param(
            *case,
            processor,
            seed,
            marks=[pytest.mark.slow] * (seed is not None or processor != FASTEST_ON[case[1]]),
            id=f"{case[0].__name__}-{case[1]}-{processor}-{seed}",
        )
        for case in CASES
        for processor in PROCESSORS
        for seed in ((None, 0) if processor == FASTEST_ON[case[1]] else (None,))
    ],
)
@torch.no_grad()
def test_a_bundle_gives_pytorchs_answers(
    make, precision, space, names, processor, seed, imported, lowest_types, draw_schedule, tmp_path
):
    """A seed draws the schedules. A processor without a dot product keeps only narrow weights."""
    torch.manual_seed(0)
    model, target, chosen = make(), arm_target(processor), []
    for layer in model.modules():  # so that every tensor spans the made-up int8 scales
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.normal_(layer.weight, std=layer.weight[0].numel() ** -0.5)
    folder, draw = imported(model, *model.inputs), random.Random(seed)

    def choose(task, *_):
        variant = max(task.variants, key=lambda name: Variant.named(name).method != "direct")
        if seed is None or not task.has_design_space:
            chosen.append(select(task, target, None, default=variant))
        else:
            chosen.append(draw_schedule(task, variant, target, draw))
        return chosen[-1]

    calibration = None if precision == "float32" else lowest_types(folder, target, precision)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "select", choose)
        patch.setattr(
            stage, "_fastest", lambda g, *_: g.taking(r.alternative for r in g.replacements)
        )
        stage.extract_and_compile(folder, target, None, space, tmp_path, calibration=calibration)
    assert not any(each.fallback for each in KernelList.read(tmp_path / KERNELS_FILE).kernels)
    if processor == FASTEST_ON[precision]:
        built = (each.implementation for each in chosen)
        held = {type(each).__name__ for each in built if each.kernel.precision == precision}
        assert set(names.split()) <= held

    actual, expected = emulated(tmp_path, processor)(model.inputs), model(*model.inputs)
    if precision == "float32":
        assert (verdict := compare(actual, expected)).passed, verdict.reason
    else:
        for ours, theirs in zip(actual, expected, strict=True):
            assert np.linalg.norm(ours - theirs.numpy()) < ERRORS[precision] * theirs.norm()


@pytest.mark.slow
@needs_qemu
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("timm:resnet18.a1_in1k", {"image_size": 64}),
        ("huggingface:sentence-transformers/all-MiniLM-L6-v2", {"seq_len": 16}),
    ],
    ids=["resnet18", "minilm"],
)
def test_a_pretrained_model_passes_the_gate_in_float32_and_int8(model, options, export, tmp_path):
    exported, target = export(model, weights="pretrained", **options), arm_target("cortex-a76")
    imported, quality = tmp_path / "import", QualityConfig()
    imported.mkdir()
    import_model(exported.folder, imported)
    stage.extract_and_compile(imported, target, None, "auto", tmp_path / "float32")
    verdict = check(emulated(tmp_path / "float32", "cortex-a76"), exported)
    print(verdict)
    assert verdict.passed, verdict.reason

    make_examples(exported.folder, None, quality, tmp_path / "examples")
    examples, bundle = Examples(tmp_path / "examples"), tmp_path / "int8"
    calibration = calibrate(imported, target, "auto", "int8", examples, quality)
    stage.extract_and_compile(imported, target, None, "auto", bundle, calibration=calibration)
    kernels = KernelList.read(bundle / KERNELS_FILE).kernels
    in_int8 = sum(each.flops * each.calls for each in kernels if each.precision == "int8")
    share = in_int8 / sum(each.flops * each.calls for each in kernels)
    verdict = check(emulated(bundle, "cortex-a76"), exported, "auto", None, examples, quality, True)
    print(verdict, f"with {share:.0%} of the arithmetic in int8")
    assert verdict.passed and share > 0.5, verdict.reason
