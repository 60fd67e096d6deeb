"""Strassen's method, and Winograd's with a stride: drawn shapes, and numbers that strain them."""

import math
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tunemill.kernels.variant import Variant

HELPERS = runpy.run_path(str(Path(__file__).with_name("drawing.py")))
seeds = HELPERS["seeds"]


def methods(kernels):
    return {Variant.named(kernel.variant).method for kernel in kernels}


@seeds(1, 40)
def test_strassen(check, draw, seed):
    rows, depth = draw.randint(48, 210), 32 * draw.randint(8, 12)
    columns, count = 96 * draw.randint(3, 5), draw.choice([1, 1, 3])
    activation, x = draw.choice([F.relu, F.gelu, torch.neg]), torch.randn(rows, depth)
    if draw.random() < 0.4:  # as attention leaves its heads
        x = torch.randn(2, rows, depth // 2)

    def block(*arguments):
        *layers, x, residual = arguments
        x = x.transpose(0, 1).flatten(1) if x.dim() == 3 else x
        if count == 1:
            return activation(layers[0](x) + residual)
        return torch.cat([activation(layer(x)) for layer in layers]) + residual[0]

    parts = [nn.Linear(depth, columns) for _ in range(count)]
    residual, threads = torch.randn(rows, columns), draw.choice([1, 2, 3, 8])
    kernels = check(block, x, residual, parts=parts, seed=seed, method="strassen", threads=threads)
    assert "strassen" in methods(kernels)


@torch.no_grad()
def test_strassen_keeps_each_output_as_exact_as_its_own_terms(imported, build):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 384, bias=False), torch.randn(61, 256).relu()
    features, units = (
        10 ** torch.empty(256).uniform_(-4, 4),
        10 ** torch.empty(384, 1).uniform_(-4, 4),
    )
    layer.weight *= units / features
    x *= features * 10 ** torch.empty(61, 1).uniform_(-26, 26)
    x[7], x[20, 1:], layer.weight[5], layer.weight[:, 9] = 0, 0, 0, 0
    loaded, kernels = build(imported(layer, x), method="strassen")
    assert methods(kernels) == {"strassen"}
    error = (loaded(x) - x.double() @ layer.weight.double().T).abs()
    typical = (x.double() / features).norm(dim=1, keepdim=True) * units.T * 256**-0.5
    assert (error <= 1e-5 * typical).all()
    assert not error[7].any() and not error[:, 5].any()


def test_strassen_keeps_nan_and_infinity_in_their_rows(check):
    x = torch.randn(50, 256)
    x[4, 3], x[11, 200], x[49, 15] = math.nan, math.inf, -math.inf
    parts = [nn.Linear(256, 384)]
    kernels = check(lambda layer, x: layer(x).relu(), x, parts=parts, method="strassen")
    assert methods(kernels) == {"strassen"}


def strided(draw, is_stem):
    if is_stem:
        side, channels = draw.choice([7, 7, 8]), draw.randint(2, 5)
    else:
        side, channels = 3, draw.randint(16, 40)
    padding = draw.randint(0, side // 2), draw.randint(0, side // 2)
    layer = nn.Conv2d(channels, draw.randint(16, 70), side, 2, padding if any(padding) else 1)
    x = torch.randn(draw.randint(1, 2), draw.randint(8, 45), draw.randint(8, 45), channels)
    return layer, x


@seeds(2, 60)
def test_strided_winograd(check, draw, seed):
    layer, x = strided(draw, is_stem=seed % 2)
    order = (0, 3, 1, 2)
    if seed % 4 == 1:
        x, order = x.permute(order).contiguous(), (0, 1, 2, 3)
    kernels = check(
        lambda conv, x: conv(x.permute(order)).relu().movedim(1, 3),
        x,
        parts=[layer],
        seed=seed,
        method="winograd",
        threads=draw.choice([1, 2, 3, 8]),
    )
    assert methods(kernels) == {"winograd"}


@pytest.mark.parametrize("seed", [0, 1])
def test_strided_winograd_keeps_nan_and_infinity_in_place(check, draw, seed):
    layer, x = strided(draw, is_stem=seed)
    x[0, 4, 5, 1], x[0, -1, -1, 0] = math.inf, math.nan
    kernels = check(
        lambda conv, x: conv(x.permute(0, 3, 1, 2)).relu().movedim(1, 3),
        x,
        parts=[layer],
        method="winograd",
    )
    assert methods(kernels) == {"winograd"}
