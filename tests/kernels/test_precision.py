"""bfloat16 and int8 through whole graphs, with every instruction set that this machine runs."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tunemill.backends.cpu.instructions import DOT_INSTRUCTIONS
from tunemill.extract.calibration import Calibration, LayerChoice, Scales
from tunemill.extract.stage import fused_graph
from tunemill.importer.segments import tvm_segments

RANGE = 5.0
"""Of every tensor in these models, whose layers keep their inputs' size."""


def calibration_of(folder, target, precision, draw):
    layers, scales = {}, {}
    for segment in tvm_segments(folder):
        for layer in fused_graph(segment, target).layers:
            kind, reason = layer.options(precision)[0]
            layers[layer.name] = LayerChoice(type=kind, reason=reason, multiplications=0)
            if layer.tensor:
                low, high = RANGE * draw.uniform(1, 2, (2, layer.input.shape[0]))
                scales[layer.tensor] = Scales.of(-low, high, np.zeros_like(low))
    return Calibration(layers=layers, scales=scales)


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


MODELS = [dense, few_rows, transposed, batched, convolutions, grouped, inverted, encoder, embedding]
FEATURES = [*DOT_INSTRUCTIONS, None]
SEEDS = [
    pytest.param(model, precision, seed, marks=[pytest.mark.slow] * (seed > 0))
    for model in MODELS
    for precision in ("bfloat16", "int8")
    for seed in range(8)
]


@pytest.mark.parametrize(("make", "precision", "seed"), SEEDS)
def test_a_narrow_model_is_as_close_as_its_type_allows(
    make, precision, seed, imported, build, host_target
):
    draw = random.Random(f"{make.__name__} {precision} {seed}")
    torch.manual_seed(seed)
    model, shape = make(draw)
    x = torch.randn(shape)
    folder = imported(kept_in_size(model), x)
    with torch.no_grad():
        expected = model(x)

    def calibrate(target):
        return calibration_of(folder, target, precision, np.random.default_rng(seed))

    own = [name for name in host_target.cpu.features if name in DOT_INSTRUCTIONS]
    features = own if seed % 2 == 0 else draw.sample(own, draw.randint(0, len(own)))
    loaded, kernels = build(
        folder,
        seed=draw.randrange(99),
        random_schedules=seed > 1,
        features=features,
        calibrate=calibrate,
    )
    error = (loaded(x) - expected).norm() / expected.norm()
    assert error < {"bfloat16": 0.01, "int8": 0.06}[precision]
    print(error, [(k.name, k.precision) for k in kernels])
