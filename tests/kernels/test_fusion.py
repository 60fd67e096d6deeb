"""What the whole-graph passes make of common blocks. `check` also compares each with PyTorch."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from tunemill.extract.stage import extract


def calls(kernels):
    return sorted(kernel.family for kernel in kernels for _ in range(kernel.calls))


def normalized(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def residual_block(stem, inner, head, x):
    x = F.max_pool2d(F.relu(stem(x)), 2)
    return head(F.relu(inner(x) + x).mean((2, 3)))


def residual_parts():
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), normalized(16))
    return [stem, nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), normalized(16)), nn.Linear(16, 10)]


def test_a_convolutional_network_needs_no_copies_and_no_elementwise_kernels(check):
    kernels = check(residual_block, torch.randn(1, 3, 24, 24), parts=residual_parts())
    assert calls(kernels) == ["convolution", "convolution", "product", "rows", "window"]


def test_the_stock_lowering_computes_the_same(check):
    kernels = check(
        residual_block, torch.randn(1, 3, 24, 24), parts=residual_parts(), space="stock"
    )
    assert set(calls(kernels)) == {"stock"}


def test_an_attention_layer_is_four_kernels(check):
    def layer(q, k, v, out, norm, x):
        heads = (part(x).view(2, 9, 4, 8).transpose(1, 2) for part in (q, k, v))
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        return norm(out(mixed) + x)

    parts = [*(nn.Linear(32, 32) for _ in range(4)), nn.LayerNorm(32)]
    kernels = check(layer, torch.randn(2, 9, 32), parts=parts)
    assert calls(kernels) == ["attention", "product", "product", "rows"]
    assert kernels[0].name.startswith("product_3x18x32x32")


def test_scores_that_the_caller_wants_too_are_not_fused_away(check):
    def attend(q, k, v):
        shares = (q @ k.mT).softmax(-1)
        return shares @ v, shares

    assert "attention" not in calls(check(attend, *torch.randn(3, 2, 7, 8).unbind()))


def test_a_product_that_is_returned_keeps_its_own_buffer(check):
    kernels = check(
        lambda a, b, x: (a(x), b(x)), torch.randn(5, 8), parts=[nn.Linear(8, 8), nn.Linear(8, 8)]
    )
    assert [kernel.calls for kernel in kernels] == [2]


def test_explicit_padding_moves_into_the_convolution(check):
    def same(conv, x):
        return conv(F.pad(x, (0, 1, 2, 1))).permute(0, 2, 3, 1)

    kernels = check(same, torch.randn(1, 3, 10, 10), parts=[nn.Conv2d(3, 8, 3, 2)])
    assert calls(kernels) == ["convolution"]


def test_widened_groups_count_only_the_real_multiplications(check):
    layer = nn.Conv2d(16, 16, 3, padding=1, groups=8)
    (kernel,) = check(
        lambda conv, x: conv(x).movedim(1, 3), torch.randn(1, 16, 5, 5), parts=[layer]
    )
    assert kernel.flops == 2 * 25 * layer.weight.numel()


def test_a_long_chain_that_reuses_values_is_cut_rather_than_blown_up(check):
    def chain(x):
        for _ in range(24):
            x = x * torch.sigmoid(x) + x * 0.25
        return x

    assert 1 < len(calls(check(chain, torch.randn(40)))) < 24


def test_new_weights_give_the_same_tasks(imported, host_target, tmp_path):
    def tasks():
        model = nn.Sequential(*residual_parts()[:2], nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
        return extract(imported(model, torch.ones(1, 3, 8, 8)), host_target, "auto", tmp_path)

    assert tasks() == tasks()


def test_rounding_to_bfloat16_survives_fusion(check):
    assert check(lambda x: (x * 3).bfloat16().float() + 1, torch.randn(50), rtol=1e-6)


def test_approximations_hold_at_every_scale_and_at_special_values(check):
    functions = [torch.exp, torch.erf, torch.tanh, torch.sigmoid, F.relu6]
    special = torch.tensor([0, math.inf, -math.inf, math.nan, 1e30, -1e30, 88.7, 88.8, -104])
    scales = torch.logspace(-30, math.log10(85), 4000)
    x = torch.cat([special, scales, -scales, torch.linspace(-12, 12, 8001)])
    # Dividing by the exact value makes the comparison relative at every element.
    exact = torch.stack([function(x.double()).float() for function in functions])
    divisors = torch.where(exact.isfinite() & (exact.abs() > 1e-37), exact, 1)

    def ratios(x, divisors):
        return tuple(function(x) / divisors[index] for index, function in enumerate(functions))

    assert check(ratios, x, divisors, rtol=5e-7)


def test_erf_and_tanh_saturate_exactly(check):
    x = torch.cat([torch.logspace(1.1, 30, 100), -torch.logspace(1.1, 30, 100)])
    assert check(lambda x: (torch.erf(x), torch.tanh(x)), x, rtol=0)
