"""The build keeps the meaning that floats and wrapping integers give a model's arithmetic."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tunemill.kernels.variant import Variant

SPACES = ("auto", "stock")
FLOATS = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 1e30, 3e38, 1e-30, 7.3, -2.5, 0.1])


@pytest.fixture
def exact(imported, build):
    """Compare to the bit, in both spaces, on inputs that the model was not exported with."""

    class Function(nn.Module):
        def forward(self, *inputs):
            return self.function(*inputs)

    def run(function, *inputs):
        model = Function()
        model.function = function
        folder = imported(model, *map(torch.ones_like, inputs))
        for space in SPACES:
            bundle, _ = build(folder, space=space)
            for ours, theirs in zip(bundle.run(inputs), function(*inputs), strict=True):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
                assert (ours.signbit() == theirs.signbit())[theirs == 0].all(), space

    return run


def test_floats_are_not_real_numbers(exact):
    def function(x, y):
        return (
            x.masked_fill(~(x > 0), 5),
            ~((x >= 0) & (x <= y)),
            (x + 12582912.0) - 12582912.0,
            x - x,
            x / x,
            (x + y) - y,
            x * 1e30 * 1e-30,
            x * 0,
            x + 0,
            0 - x,
            x + 1 > x,
            x * x - y * y,
            torch.div(x.clamp(-99, 99), 0.1, rounding_mode="floor"),
            torch.where(x < y, x, y),
            torch.where((x < y)[:1].expand_as(x), x, y),
        )

    exact(function, *torch.cartesian_prod(FLOATS, FLOATS).T.contiguous())


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_integers_wrap(exact, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max

    def function(x, y):
        return (
            x * 4096 > 0,
            x + 1 > x,
            x - y < 0,
            x * x >= 0,
            x * 4 // 4,
            (x * 6) % 3,
            x.abs() >= 0,
            x == low,
            x >= high,
            x > low,
            x % (y | 1),
        )

    numbers = torch.tensor([low, low + 1, high, high // 4096 + 1, 0, 1, -1, 7, -12], dtype=dtype)
    exact(function, *torch.cartesian_prod(numbers, numbers).T.contiguous())


def test_an_epilogue_is_kept_too(check):
    layer = nn.Linear(8, 20, bias=False)
    layer.weight.data = torch.randint(-9, 9, (20, 8)) / 8
    x = torch.randint(-9, 9, (5, 8)).float()
    (kernel,) = check(lambda f, x: (f(x) + 12582912.0) - 12582912.0, x, parts=[layer], rtol=0)
    assert kernel.family == "product"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_norms_of_equal_numbers_are_zero(imported, build, dtype):
    class Norms(nn.Module):
        def forward(self, x):
            return (
                F.layer_norm(x, (383,), eps=1e-12),
                F.group_norm(x, 2, eps=1e-12),
                F.instance_norm(x, eps=1e-12),
                x.var(-1),
                F.layer_norm(x.mT, (6,), eps=1e-12),
            )

    x = torch.tensor([2.64, -1e4 / 3, 0.1, 7e-20], dtype=dtype).view(4, 1, 1).repeat(1, 6, 383)
    folder = imported(Norms(), torch.randn_like(x))
    for space in SPACES:
        bundle, _ = build(folder, space=space)
        assert [int(output.count_nonzero()) for output in bundle.run([x])] == [0] * 5, space


@pytest.mark.parametrize("space", SPACES)
def test_deviations_neither_overflow_nor_vanish(check, space):
    def spreads(x, scale, long):
        large = x[:1] / scale[:1] * 1e19
        return x.std(1, keepdim=True) / scale, large.var(1) / 1e38, long.std() / 1e19

    scale = torch.tensor([[1e30], [1e19], [1], [1e-25]])
    assert check(spreads, torch.randn(4, 70) * scale, scale, torch.randn(40000) * 1e19, space=space)


@pytest.mark.parametrize(
    ("kernel", "groups", "method"),
    [(3, 1, "winograd"), (3, 8, "direct"), (1, 8, "direct"), (3, 4, "winograd")],
)
def test_a_convolution_keeps_nan_and_infinity_in_place(check, kernel, groups, method):
    channels = 16 if groups == 4 else 32
    x = torch.randn(2, 13, 14, channels)
    x[0, 4, 5, 3], x[1, 0, 13, 9], x[1, 7, 7, 15] = math.nan, math.inf, -math.inf
    (built,) = check(
        lambda conv, x: conv(x.permute(0, 3, 1, 2)).relu().movedim(1, 3),
        x,
        parts=[nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=groups)],
        method=method,
        seed=0,
    )
    assert Variant.named(built.variant).method == method


def test_uneven_pooling_windows_keep_an_infinity(check):
    x = torch.randn(1, 2, 7, 7)
    x[0, 0, 0, 0] = math.inf
    assert check(lambda x: F.adaptive_avg_pool2d(x, 4), x)
