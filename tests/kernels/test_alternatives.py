"""The fusions and layouts between which tuning chooses, each against PyTorch."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tunemill.compile.constants import elements
from tunemill.extract.blocking import with_new_strides
from tunemill.extract.stage import extract
from tunemill.extract.views import Buffer, ImportedWeight, View

HELPERS = runpy.run_path(str(Path(__file__).with_name("drawing.py")))
seeds, size, families = (HELPERS[name] for name in ("seeds", "size", "families"))
ACTIVATIONS = [F.relu6, F.silu, lambda x: x]


@seeds(2, 90)
def test_fused_projection(check, draw, seed):
    channels, wide, outputs = 1 + size(draw, 30), 1 + size(draw, 100), 1 + size(draw, 50)
    side, stride, activation = draw.choice([3, 3, 5]), draw.randint(1, 2), draw.choice(ACTIVATIONS)
    expand = nn.Conv2d(channels, wide, 1) if seed % 3 else nn.Identity()
    depthwise = nn.Conv2d(wide, wide, side, stride, draw.randint(0, side // 2), groups=wide)
    height, width = (stride * draw.randint(10, 19) + side for _ in range(2))
    x = torch.randn(draw.randint(1, 2), height, width, channels if seed % 3 else wide)
    project = nn.Conv2d(wide, outputs, 1)
    residual = torch.randn(project(depthwise(expand(x.movedim(3, 1)))).movedim(1, 3).shape)

    def block(expand, depthwise, project, x, residual):
        x = activation(expand(x.movedim(3, 1))) if seed % 3 else x.movedim(3, 1)
        return project(activation(depthwise(x))).movedim(1, 3) + residual

    parts = [expand, depthwise, project]
    kernels = check(block, x, residual, parts=parts, seed=seed, alternative="fused projection")
    assert families(kernels) == {"chained"}


@seeds(1, 40)
def test_norm_in_product(check, draw, seed):
    rows, depth, columns = draw.randint(50, 130), 2 + size(draw, 150), 1 + size(draw, 90)
    norm, count = draw.choice([nn.LayerNorm(depth), nn.Softmax(-1)]), draw.choice([1, 3])
    activation, x = draw.choice(ACTIVATIONS), torch.randn(2, rows, depth)
    x[0, 3] = 7  # its norm is exactly zero

    def block(norm, *arguments):
        *layers, x = arguments
        x = norm(x)
        return torch.cat([activation(layer(x)) for layer in layers])

    parts = [norm, *(nn.Linear(depth, columns) for _ in range(count))]
    kernels = check(block, x, parts=parts, seed=seed, alternative="norm in product")
    assert "chained" in families(kernels) and "rows" not in families(kernels)


@seeds(1, 20)
def test_blocked_layout_between_products(check, draw, seed):
    rows, depth, wide = draw.randint(400, 450), size(draw, 30), 64 * draw.choice([4, 5, 6, 9])
    kernels = check(
        lambda up, down, x, shift: down(F.silu(up(x) + shift)),
        torch.randn(rows, depth),
        torch.randn(rows, wide),
        parts=[nn.Linear(depth, wide), nn.Linear(wide, size(draw, 40))],
        seed=seed,
        alternative="blocked layout",
    )
    assert any(kernel.name.count("x") == 3 for kernel in kernels)


@seeds(1, 20)
def test_blocked_layout_before_attention(check, draw, seed):
    batch, heads, width = draw.randint(2, 3), draw.randint(4, 5), draw.choice([64, 96])
    x, is_one_layer = torch.randn(batch, draw.randint(66, 80), 24), seed % 2

    def block(*arguments):
        *layers, x = arguments
        parts = layers[0](x).chunk(3, -1) if is_one_layer else [layer(x) for layer in layers]
        split = (part.unflatten(2, (heads, width)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*split)

    parts = [nn.Linear(24, heads * width * n) for n in ([3] if is_one_layer else [1, 1, 1])]
    kernels = check(block, x, parts=parts, seed=seed, alternative="blocked layout")
    assert kernels[0].name.startswith(f"product_{3 * heads}x")


@pytest.mark.parametrize("seed", range(30))
def test_a_view_finds_its_elements_in_a_new_layout(seed):
    draw, sizes = random.Random(seed), (2, 6, 4, 8)
    old = np.arange(np.prod(sizes)).reshape(sizes)
    new = np.ascontiguousarray(old.swapaxes(1, 2))
    levels = [(8, 1), (4, 48), (6, 8), (2, 192)]
    whole, found = View.whole(Buffer(0, old.size, "int64", ImportedWeight(0)), sizes), 0
    for _ in range(40):
        shape = draw.choice([(12, 32), (2, 6, 8, 4), (4, 3, 2, 16), (3, 128), (384,), (32, 12)])
        view = whole.reshape(shape).permute(draw.sample(range(len(shape)), len(shape)))
        axis, step = draw.randrange(len(shape)), draw.randint(1, 2)
        start = draw.choice([0, draw.randrange(view.shape[axis])])
        count = draw.randint(1, -(-(view.shape[axis] - start) // step))
        view = draw.choice([view, view.slice(axis, start, count, step)])
        if moved := with_new_strides(view, levels):
            found += 1
            np.testing.assert_array_equal(elements(moved, [new]), elements(view, [old]))
    assert found > 10


class Excited(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.project = nn.Conv2d(12, outputs, 1)

    def forward(self, x):
        x = x.movedim(3, 1)
        return self.project(x * x.mean((2, 3), keepdim=True).sigmoid()).movedim(1, 3)


@pytest.mark.parametrize(
    ("outputs", "alternative", "scaled"),
    [(8, "no scaled weights", 64), (40, "scaled weights", 40)],
)
def test_squeeze_and_excitation_offers_its_other_form(check, outputs, alternative, scaled):
    x, parts = torch.randn(1, 8, 8, 12), [Excited(outputs)]
    kernels = check(lambda block, x: block(x), x, parts=parts, alternative=alternative)
    (scaling,) = (each for each in kernels if each.family == "pointwise")
    assert scaling.flops == 12 * scaled


def test_a_tensor_that_is_read_twice_keeps_its_kernel(imported, host_target, tmp_path):
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[1](y := self[0](x)) + y

    x, parts = torch.randn(64 * host_target.threads, 16), (nn.LayerNorm(16), nn.Linear(16, 16))
    once, twice = (
        extract(imported(kind(*parts), x), host_target, "auto", tmp_path).alternatives
        for kind in (nn.Sequential, Twice)
    )
    assert [each.name for each in once] == ["norm in product"] and not twice
