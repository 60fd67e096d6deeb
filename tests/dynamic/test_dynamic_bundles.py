"""Compiled dynamic bundles against PyTorch, at every size."""

import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from tunemill.bundle.dimensions import Dimension
from tunemill.cli import app
from tunemill.config.model import ModelSpec
from tunemill.errors import TunemillError
from tunemill.profiling.table import time_kernels
from tunemill.runtime.weights import read_weights

WIDTH, WORDS = 16, 50
LENGTHS = range(2, 13)


class Transformer(nn.Module):
    """One layer of attention with the caller's mask, and one that has no mask at all."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.randn(max(LENGTHS), WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, mask):
        x = self.project(self.words(tokens - 1) + self.places[: tokens.shape[1]])
        x = x + nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None].bool())
        return {"states": (x @ x.mT / WIDTH).softmax(-1) @ x, "last": x[:, -1]}


def sentences(batch, length):
    """Zero is no word here, so the runtime's padding must not reach the embedding."""
    generator = torch.Generator().manual_seed(100 * batch + length)
    tokens = torch.randint(1, WORDS + 1, (batch, length), generator=generator)
    ends = torch.randint(1, length + 1, (batch, 1), generator=generator)
    return tokens, (torch.arange(length) < ends).long()


@pytest.fixture(scope="module")
def transformer(traced, built):
    both = {"tokens": 0, "mask": 0}
    batch = {"axes": both, "max": 3, "samples": 1}
    seq = {"axes": dict.fromkeys(both, -1), "min": 2, "max": max(LENGTHS), "samples": 7}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dimension, "buckets", [max(LENGTHS)])  # few programs, and the most padding
        return built(traced(Transformer(), sentences(2, 5), batch=batch, seq=seq))


@torch.no_grad()
def test_a_transformer_matches_at_every_size(transformer):
    _, model = transformer
    reference = Transformer()
    for batch, length in itertools.product((1, 2, 3), LENGTHS):
        inputs = sentences(batch, length)
        torch.testing.assert_close(model(*inputs), reference(*inputs), rtol=1e-4, atol=1e-4)


class Acoustic(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(4, 8, 3, stride=2, padding=1)

    def forward(self, x):
        y = self.filter(x.log())  # the logarithm makes the padding infinite
        return y, y.mean(-1), y.softmax(-1)


@torch.no_grad()
def test_convolution_mean_and_softmax_match_at_every_length(traced, built):
    reference, generator = Acoustic(), np.random.default_rng(0)
    frames = {"axes": {"x": 2}, "min": 3, "max": 9, "samples": 9}
    _, model = built(traced(reference, (torch.rand(1, 4, 8),), frames=frames))
    for length in range(3, 10):
        x = generator.uniform(0.1, 2, (1, length, 4)).astype("float32").transpose(0, 2, 1)
        for actual, expected in zip(model(x), reference(torch.from_numpy(x)), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        ((1, 13), (1, 13), "the input tokens .* seq is 13, and the bundle takes 2 to 12"),
        ((0, 5), (0, 5), "the input tokens .* batch is 0"),
        ((1, 5), (5,), r"the input mask has shape \(5,\), and the bundle takes \(batch, seq\)"),
        ((1, 5), (1, 6), "the input mask .* seq is 6, but it is 5 in tokens"),
    ],
)
def test_a_wrong_shape_is_named(transformer, tokens, mask, message):
    with pytest.raises(TunemillError, match=message):
        transformer[1](np.ones(tokens, "int64"), np.ones(mask, "int64"))


def test_a_wrong_dtype_and_a_wrong_index_are_named(transformer):
    ones = np.ones((1, 5), "int64")
    with pytest.raises(TunemillError, match="the input mask has dtype float32"):
        transformer[1](ones, ones.astype("float32"))
    with pytest.raises(TunemillError, match=r"embedding in module .*words"):
        transformer[1](ones + WORDS, ones)


def test_threads_call_at_different_sizes(transformer):
    _, model = transformer
    calls = [sentences(1 + length % 3, length) for length in LENGTHS]
    alone = [model(*inputs) for inputs in calls]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda inputs: model(*inputs), calls * 4))
    torch.testing.assert_close(together, alone * 4, rtol=0, atol=0)


def test_programs_share_their_weights(transformer):
    bundle, model = transformer
    tables = [
        array
        for step in model.manifest.program.steps
        for array in read_weights(bundle, step.name)
        if array.size == WORDS * WIDTH
    ]
    assert len(tables) == len(model.manifest.program.graphs) > 1
    assert len({table.ctypes.data for table in tables}) == 1


def test_it_runs_without_torch(transformer):
    code = (
        "import sys; sys.modules['torch'] = None; import numpy, tunemill; "
        "x = numpy.ones((2, 5), 'int64'); print(tunemill.load(sys.argv[1])(x, x)['states'].shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, transformer[0]], text=True)
    assert printed.strip() == f"(2, 5, {WIDTH})"


def test_kernel_tables_follow_the_dimensions(transformer):
    bundle, _ = transformer
    arguments = ["kernels", str(bundle), "--dim", "seq=7", "--dim", "batch=1", "--json"]
    rows = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert all(row["dims"] == {"batch": 1, "seq": 7} for row in rows)
    assert any(row["name"].startswith("attention_1x7") for row in rows)

    tables = time_kernels(bundle, samples=2, shapes={}, dims={"batch": 3})
    assert len(tables) == 2
    assert all(table.in_model and table.rows and table.dims["seq"] in LENGTHS for table in tables)
    with pytest.raises(TunemillError, match="seq is 99"):
        time_kernels(bundle, shapes={"tokens": (1, 99)})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"min": 9}, "make max the larger"),
        ({"samples": [4, 9]}, "the sample 9 is outside 1 to 8"),
        ({"max": 100, "samples": list(range(1, 100))}, "99 shapes"),
        ({"axis": 1}, "did you mean 'axes'"),
    ],
)
def test_a_bad_dimension_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec(model="timm:resnet18", dynamic={"seq": {"axes": {"x": 1}, "max": 8} | keys})
