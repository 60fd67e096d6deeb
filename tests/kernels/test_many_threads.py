"""Kernels that are split for 16 and 64 threads, and run on as many."""

import random
import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import tvm
from torch import nn
from torch.nn import functional as F
from tvm import s_tir, tirx

from tunemill.backends.cpu.build import lowering_passes
from tunemill.backends.spaces import task_of
from tunemill.support.rewriting import find
from tunemill.targets.target import Cpu
from tunemill.tune.space import Space, WarmStart

BALANCE = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "balance.py"))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


CHANNELS_LAST = Apply(lambda x: x.permute(0, 3, 1, 2))


def image(draw, channels, least=13):
    return draw(1, 2), draw(least, 30), draw(least, 30), channels


def product(draw):
    depth = draw(60, 300)
    return [nn.Linear(depth, draw(60, 300)), nn.ReLU()], (draw(30, 200), depth)


def batched_product(draw):
    return [Apply(lambda x: x @ x.flip(0).mT)], (draw(5, 9), draw(60, 90), draw(60, 90))


def convolution(draw):
    groups = draw(1, 2)
    channels = groups * draw(50, 70)
    layer = nn.Conv2d(channels, groups * draw(17, 70), 3, 2, 1, groups=groups)
    return [CHANNELS_LAST, layer], image(draw, channels, least=20)


def winograd(draw):
    channels = draw(16, 70)
    return [CHANNELS_LAST, nn.Conv2d(channels, draw(16, 150), 3, padding=1)], image(draw, channels)


def window(draw):
    """Between the products, it pools bytes in int8."""
    channels = draw(130, 200)
    pool, depthwise = nn.MaxPool2d(3, 1, 1), nn.Conv2d(channels, channels, 3, groups=channels)
    between = pool if draw(0, 1) else nn.Sequential(pool, depthwise)
    layers = nn.Conv2d(8, channels, 1), between, nn.Conv2d(channels, 8, 1)
    return [CHANNELS_LAST, *layers], image(draw, 8, least=17)


def expansion(draw):
    thin, wide = draw(8, 30), draw(70, 200)
    depthwise = nn.Conv2d(wide, wide, 3, draw(1, 2), 1, groups=wide)
    return [CHANNELS_LAST, nn.Conv2d(thin, wide, 1), nn.ReLU6(), depthwise], image(draw, thin)


def attention(draw):
    attend = Apply(lambda x: F.scaled_dot_product_attention(*x))
    return [attend], (3, 1, draw(2, 6), draw(40, 130), draw(16, 40))


def rows(draw):
    width = draw(300, 400)
    norm = nn.LayerNorm(width) if draw(0, 1) else Apply(lambda x: x - x.mean(0))
    return [norm, nn.Linear(width, 8)], (draw(110, 150), width)


def pointwise(draw):
    width = draw(1000, 3000)
    join = Apply(lambda x: torch.cat([x, x.tanh()], 1))
    return [join, nn.Linear(2 * width, 8)], (draw(17, 23), width)


def generic(draw):
    lookup = Apply(lambda x: (x * 40).abs().long()), nn.Embedding(300, draw(700, 900))
    return lookup, (draw(2, 3), draw(25, 30))


FAMILIES = {batched_product: "product", winograd: "convolution"}
IN_CI = {
    product: ("float32", 0),
    batched_product: None,
    convolution: ("int8", 3),
    winograd: ("float32", 3),
    window: ("float32", 1),
    expansion: ("int8", 0),
    attention: ("bfloat16", 3),
    rows: ("float32", 2),
    pointwise: ("float32", 3),
    generic: ("float32", 1),
}
CASES = [
    pytest.param(make, precision, seed, marks=[pytest.mark.slow] * ((precision, seed) != quick))
    for make, quick in IN_CI.items()
    for precision in ("float32", "bfloat16", "int8")
    for seed in range(6)
    if (make, precision) != (winograd, "int8")
]


def call(loaded, x):
    """From a new thread: TVM's pool belongs to its caller, and cannot grow."""
    with ThreadPoolExecutor(1) as caller:
        return caller.submit(loaded, x).result()


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5 * float(theirs.abs().max()))


@pytest.mark.parametrize(("make", "precision", "seed"), CASES)
@torch.no_grad()
def test_a_family_keeps_its_answers(
    make, precision, seed, imported, build, host_target, lowest_types
):
    """Six seeds cover each processor at each count. Below float32, PyTorch's answer is too far off
    to show one wrong tile, so the bundle for one thread gives the answer."""
    torch.manual_seed(seed)
    layers, shape = make(random.Random(f"{make.__name__} {precision} {seed}").randint)
    model, x = nn.Sequential(*layers), torch.randn(shape)
    folder = imported(model, x)
    method = "winograd" if make is winograd else "direct"
    options = {"seed": seed, "method": method, "features": host_target.cpu.features}
    if precision == "float32":
        expected = model(x)
    else:
        options["calibrate"] = partial(lowest_types, folder, precision=precision)
        expected = call(build(folder, threads=1, **options)[0], x)
        assert (expected - model(x)).norm() < 0.06 * model(x).norm()
    for is_random in (False, True):
        threads = (16, 64)[seed % 2]
        loaded, kernels = build(folder, threads=threads, random_schedules=is_random, **options)
        assert FAMILIES.get(make, make.__name__) in {kernel.family for kernel in kernels}
        assert_close(call(loaded, x), expected)


@torch.no_grad()
def test_a_whole_model_on_16_threads(imported, build):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, padding=1)
    block = nn.Conv2d(32, 96, 1), nn.ReLU6(), nn.Conv2d(96, 96, 3, groups=96)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 10)
    model, x = nn.Sequential(*stem, *block, *head), torch.randn(1, 3, 96, 96)
    loaded, _ = build(imported(model, x), seed=0, threads=16)
    assert_close(call(loaded, x), model(x))


@pytest.fixture(scope="module")
def target_for(host_target):
    def target(threads):
        cpu = Cpu(vector_bytes=64, vector_registers=32, threads=threads)
        return host_target.model_copy(update={"cpu": cpu, "threads": threads})

    return target


@pytest.fixture(scope="module")
def kernel_in(imported, target_for):
    def kernel(model, *shape):
        folder = imported(model, torch.randn(shape))
        return max(BALANCE["kernel_calls"](folder, target_for(1), "float32"), key=lambda k: k.flops)

    return kernel


def test_a_record_keeps_its_number_of_threads(kernel_in, target_for):
    target = target_for(16)
    task = task_of(kernel_in(nn.Linear(64, 256), 64, 64), target)
    space = Space(task, task.variants[0], target, 0, WarmStart(()))
    assert space.knobs["threads"] == (16, 8, 2) and len(space.knobs["blocks"]) > 1
    stored = space.trace_json(space.schedule(space.default | {"threads": 2}))
    replayed = s_tir.Schedule(space.workload.mod)
    s_tir.Trace.apply_json_to_schedule(stored, replayed)
    passes = [tirx.transform.BindTarget(tvm.target.Target(target.tvm)), *lowering_passes()]
    loops = find(tvm.transform.Sequential(passes)(replayed.mod)["main"].body, tirx.For)
    assert [int(loop.extent) for loop in loops if loop.kind == tirx.ForKind.PARALLEL] == [2]


def test_the_balance_counts_partial_vectors_chunks_and_serial_parts(kernel_in, target_for):
    """A ReLU takes a cycle for each vector, and a row of 1,000 has 63 of them."""
    cost_of, relu = BALANCE["cost_of"], Apply(lambda x: x[:, :1000].relu())
    large = kernel_in(relu, 33, 1024)
    cost = cost_of(large, target_for(2))
    assert (cost.work, cost.span, cost.serial, cost.jobs) == (33 * 63, 17 * 63, 0, (33,))
    cost = cost_of(large, target_for(2), {"parallel": 1})
    assert (cost.work, cost.span, cost.serial, cost.jobs) == (33 * 63, 33 * 63, 33 * 63, ())


@pytest.mark.parametrize(("threads", "least"), [(16, 0.9), (64, 0.8)])
def test_small_layers_are_shared_evenly(threads, least, kernel_in, target_for):
    convolution = nn.Sequential(CHANNELS_LAST, nn.Conv2d(128, 128, 3, padding=1))
    for kernel in kernel_in(nn.Linear(320, 200), 100, 320), kernel_in(convolution, 1, 20, 20, 128):
        cost = BALANCE["cost_of"](kernel, target_for(threads))
        assert cost.work / (threads * cost.span) > least
