"""bfloat16 and int8 through whole graphs, with every instruction set that this machine runs."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tunemill.backends.cpu.instructions import DOT_INSTRUCTIONS
from tunemill.extract.stage import lower
from tunemill.importer.segments import tvm_segments


def kept_in_size(module):
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.Conv2d):
            nn.init.normal_(part.weight, std=part.weight[0].numel() ** -0.5)
    return module


class Residual(nn.Module):
    def __init__(self, *body):
        super().__init__()
        self.body = nn.Sequential(*body)

    def forward(self, x):
        return x + self.body(x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def dense(draw):
    rows, a, b, c = (draw.randint(5, 90) for _ in range(4))
    activation = draw.choice([nn.ReLU, nn.GELU, nn.ReLU6, nn.Tanh])()
    return nn.Sequential(nn.Linear(a, b), activation, nn.Linear(b, c)), (rows, a)


def few_rows(draw):
    a, b = draw.randint(70, 130), draw.randint(70, 130)
    return nn.Linear(a, b), (draw.randint(1, 4), a)


def transposed(draw):
    rows, a, b = (draw.randint(5, 60) for _ in range(3))
    turn = Apply(lambda x: x.transpose(1, 2))
    return nn.Sequential(nn.Linear(b, a), turn, nn.Linear(rows, b)), (2, rows, b)


def batched(draw):
    shape = (3, draw.randint(5, 40), draw.randint(2, 40))
    return Apply(lambda x: x @ x.transpose(1, 2).tanh() / shape[2]), shape


def convolutions(draw):
    a, b = draw.choice([3, 8, 17]), draw.choice([16, 20, 35])
    first = nn.Conv2d(a, b, draw.choice([3, 5]), draw.choice([1, 2]), draw.choice([0, 1, 2]))
    block = Residual(nn.Conv2d(b, 12, 1), nn.ReLU(), nn.Conv2d(12, b, 3, padding=2, dilation=2))
    last = nn.Conv2d(b, 24, draw.choice([1, 2]), 2)
    layers = first, nn.MaxPool2d(2, 1), block, nn.ReLU(), last
    return nn.Sequential(*layers), (draw.randint(1, 2), a, draw.randint(15, 20), 17)


def grouped(draw):
    groups, width = draw.choice([2, 4, 6]), draw.choice([3, 4, 8, 18])
    wide, size = groups * width, draw.choice([1, 3])
    layers = nn.Conv2d(5, wide, 1), nn.Conv2d(wide, wide, size, padding=size // 2, groups=groups)
    return nn.Sequential(*layers, nn.SiLU(), nn.Conv2d(wide, 9, 1)), (1, 5, 9, draw.randint(5, 12))


def inverted(draw):
    thin, wide = draw.choice([8, 11]), draw.choice([48, 70])
    depthwise = nn.Conv2d(wide, wide, 3, padding=1, groups=wide)
    block = nn.Conv2d(thin, wide, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(wide, thin, 1)
    return nn.Sequential(nn.Conv2d(3, thin, 3), Residual(*block)), (1, 3, 12, draw.randint(8, 14))


def encoder(draw):
    heads, size = draw.randint(2, 3), draw.choice([7, 16, 24])
    width = heads * size

    def attend(x):
        q, k, v = x.unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    block = Residual(nn.Linear(width, 3 * width), Apply(attend), nn.Linear(width, width))
    return nn.Sequential(nn.LayerNorm(width), block), (2, draw.randint(5, 70), width)


def embedding(draw):
    table = nn.Embedding(200, draw.randint(30, 50))
    return nn.Sequential(Apply(lambda x: (x * 40).abs().long()), table), (2, draw.randint(1, 9))


PRODUCTS = [dense, transposed, convolutions, grouped, inverted, encoder]
MODELS = [*PRODUCTS, few_rows, batched, embedding]
ERRORS = {"bfloat16": 0.01, "int8": 0.06}
IN_CI = {"bfloat16": [grouped, encoder, few_rows], "int8": [convolutions, inverted, embedding]}
CASES = [
    pytest.param(make, precision, seed, marks=[pytest.mark.slow] * (seed > 0 or make not in quick))
    for make in MODELS
    for precision, quick in IN_CI.items()
    for seed in range(8)
]


@pytest.mark.parametrize(("make", "precision", "seed"), CASES)
@torch.no_grad()
def test_a_narrow_model_is_as_close_as_its_type_allows(
    make, precision, seed, imported, build, host_target, lowest_types
):
    """Odd seeds leave out some of the processor's instructions."""
    draw = random.Random(f"{make.__name__} {precision} {seed}")
    torch.manual_seed(seed)
    model, shape = make(draw)
    x = torch.randn(shape)
    folder = imported(kept_in_size(model), x)
    own = [name for name in host_target.cpu.features if name in DOT_INSTRUCTIONS]
    features = draw.sample(own, draw.randint(0, len(own))) if seed % 2 else own
    loaded, kernels = build(
        folder,
        seed=draw.randrange(99),
        random_schedules=seed > 1,
        features=features,
        calibrate=partial(lowest_types, folder, precision=precision),
    )
    error = (loaded(x) - model(x)).norm() / model(x).norm()
    assert error < ERRORS[precision]
    if make is embedding:
        (lookup,) = (kernel for kernel in kernels if kernel.family == "generic")
        assert lookup.arguments[0].dtype == {"int8": "int8", "bfloat16": "uint16"}[precision]
    if make in PRODUCTS and precision in (DOT_INSTRUCTIONS[name].precision for name in features):
        direct = [k for k in kernels if k.variant.startswith("panel")]
        assert {kernel.precision for kernel in direct} == {precision}


def lowered(model, x, precision, imported, lowest_types, target, features):
    cpu = target.cpu.model_copy(update={"features": features})
    target, folder = target.model_copy(update={"cpu": cpu}), imported(model, x)
    calibration = lowest_types(folder, target, precision)
    return lower(tvm_segments(folder)[0], target, "auto", (), calibration), calibration


def test_tensors_are_narrowed_by_their_producers(imported, lowest_types, host_target):
    block = Residual(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
    tokens = Apply(lambda x: x.flatten(2).mT)
    trunk = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), block, nn.Conv2d(16, 16, 1), tokens
    model = nn.Sequential(*trunk, nn.LayerNorm(16), Residual(nn.Linear(16, 16)))
    arguments = model, torch.randn(1, 3, 14, 14), "int8", imported, lowest_types, host_target
    graph, _ = lowered(*arguments, ["avx2"])
    assert [(graph.tasks[x.task].family, *(y.dtype for y in x.outputs)) for x in graph.calls] == [
        ("pointwise", "uint8"),
        ("convolution", "uint8"),
        ("window", "uint8"),
        ("convolution", "uint8"),
        ("product", "uint8"),
        ("product", "float32"),
        ("rows", "float32", "uint8"),
        ("product", "float32"),
    ]


@pytest.mark.parametrize(
    ("rows", "precision", "features", "kind", "reason"),
    [
        (9, "int8", ["avx2"], "int8", ""),
        (9, "int8", ["avx512bf16"], "bfloat16", "no int8 dot product"),
        (9, "int8", [], "int8 weights", "no int8 dot product"),
        (9, "bfloat16", ["avx2"], "bfloat16 weights", "no bfloat16 dot product"),
        (1, "int8", ["avx2", "avx512bf16"], "int8 weights", "at most 4 rows"),
    ],
)
def test_a_layer_takes_the_lowest_type_that_is_fast_and_says_why(
    rows, precision, features, kind, reason, imported, lowest_types, host_target
):
    arguments = nn.Linear(64, 64), torch.randn(rows, 64), precision, imported, lowest_types
    graph, calibration = lowered(*arguments, host_target, features)
    (choice,) = calibration.layers.values()
    assert choice.type == kind and reason in choice.reason and bool(reason) == bool(choice.reason)
    assert graph.calls[-1].inputs[1].dtype == ("int8" if "int8" in kind else "uint16")


def test_a_small_layer_says_why_it_stays_in_float32(imported, lowest_types, host_target):
    arguments = nn.Linear(8, 8), torch.randn(1, 8), "int8", imported, lowest_types, host_target
    (choice,) = lowered(*arguments, ["avx2"])[1].layers.values()
    assert choice.type == "float32" and "fewer than 4,096 weights" in choice.reason


def test_shared_weights_are_quantized_once(imported, lowest_types, host_target):
    layer = nn.Linear(128, 128)
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), layer)
    arguments = model, torch.randn(8, 128), "int8", imported, lowest_types, host_target
    graph, calibration = lowered(*arguments, ["avx2"])
    assert len(calibration.layers) == len({call.inputs[1] for call in graph.calls[1:]}) == 1
