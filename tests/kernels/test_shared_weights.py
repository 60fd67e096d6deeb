"""Tied and shared weights are stored once, and give the answers of separate copies."""

import numpy as np
import pytest
import torch
from torch import nn

import tunemill
from tunemill.bundle.weights import ALIGNMENT, map_weights, save_weights
from tunemill.compile import packings
from tunemill.compile.stage import extract_and_compile
from tunemill.extract.stage import extract

WORDS, WIDTH = 3001, 50  # neither fills its last panel, or its last word
BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


class Tied(nn.Module):
    def __init__(self, between=torch.tanh, transposed=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.between, self.transposed = nn.Embedding(WORDS, WIDTH), between, transposed

    def forward(self, tokens, *shares):
        states = self.between(self.words(tokens))
        table = self.words.weight
        return states, (states @ table.T if self.transposed else shares[0] @ table)


def tokens(count=9):
    return torch.linspace(0, WORDS - 1, count).long()[None]


def stored_bytes(bundle):
    return sum(file.stat().st_size for file in bundle.glob("*.weights"))


def error(ours, theirs):
    return float((ours - theirs.detach()).norm() / theirs.detach().norm())


@pytest.fixture
def compiled(imported, lowest_types, host_target, tmp_path_factory):
    """Gives a model's answers from its bundle, and the bytes of the bundle's weights."""

    def run(model, inputs, precision="float32"):
        folder, bundle = imported(model, *inputs), tmp_path_factory.mktemp("bundle")
        types = None if precision == "float32" else lowest_types(folder, host_target, precision)
        extract_and_compile(folder, host_target, None, "auto", bundle, calibration=types)
        return tunemill.load(bundle).run(inputs), stored_bytes(bundle)

    return run


@pytest.mark.parametrize(
    ("precision", "count"),
    [
        *((precision, 9) for precision in BYTES),
        *(pytest.param(precision, 1, marks=pytest.mark.slow) for precision in BYTES),
    ],
)
def test_a_tied_table_is_stored_once(compiled, monkeypatch, precision, count):
    model, inputs = Tied(), [tokens(count)]
    answers, size = compiled(model, inputs, precision)
    assert size < 1.1 * WORDS * (WIDTH * BYTES[precision] + 8)
    limit = {"float32": 1e-6, "bfloat16": 5e-3, "int8": 4e-2}[precision]
    assert max(map(error, answers, model(*inputs))) < limit

    monkeypatch.setattr(packings, "_FLOPS_PER_PACKED_ELEMENT", float("inf"))
    apart, larger = compiled(model, inputs, precision)
    assert larger > 1.7 * size
    torch.testing.assert_close(answers, apart, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_table_is_read_from_its_widened_copy(compiled, dtype):
    model, inputs = Tied(between=nn.Identity()).to(dtype), [tokens()]
    (states, logits), size = compiled(model, inputs)
    assert size < 1.1 * 4 * WORDS * WIDTH
    torch.testing.assert_close(states, model(*inputs)[0], rtol=0, atol=0)
    assert error(logits.float(), model(*inputs)[1].float()) < 5e-3


def test_a_table_that_is_multiplied_as_it_is_stored(compiled):
    model = Tied(transposed=False)
    inputs = [tokens(), torch.rand(5, WORDS)]
    answers, size = compiled(model, inputs)
    assert size < 1.4 * 4 * WORDS * WIDTH  # its 50 columns are padded
    assert max(map(error, answers, model(*inputs))) < 1e-5


def test_indices_from_the_end_read_a_tied_table(compiled):
    class Indexed(Tied):
        def forward(self, tokens):
            return self.words.weight[tokens] @ self.words.weight.T

    model, inputs = Indexed(), [-1 - tokens().view(3, 3)]
    (answer,), size = compiled(model, inputs)
    assert size < 1.1 * 4 * WORDS * WIDTH
    assert error(answer, model(*inputs)) < 1e-6


def test_a_table_keeps_its_copy_where_reading_panels_would_cost_time(compiled):
    model = Tied(transposed=False)
    inputs = [tokens(2000), torch.rand(1, WORDS)]
    answers, size = compiled(model, inputs)
    assert size >= 2 * 4 * WORDS * WIDTH
    assert max(map(error, answers, model(*inputs))) < 1e-5


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_tie_across_a_pytorch_step(compiled, precision):
    model, inputs = Tied(between=torch.special.i0e), [tokens()]
    answers, size = compiled(model, inputs, precision)
    assert size < 1.1 * WORDS * (WIDTH * BYTES[precision] + 8)
    assert max(map(error, answers, model(*inputs))) < (1e-5 if precision == "float32" else 4e-2)


class Reused(nn.Module):
    """One layer at several heights, alone and merged with a sibling."""

    def __init__(self, between=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.between = nn.Linear(192, 192), nn.Linear(192, 192), between

    def forward(self, x):
        x = self.between(self.first(x) * self.second(x))
        return self.first(x[:7]).relu(), self.second(x[:1]), self.first(x[:33])


@pytest.mark.parametrize(
    ("precision", "between"),
    [
        ("float32", torch.special.i0e),  # it stays in PyTorch
        ("int8", torch.tanh),
        pytest.param("float32", torch.tanh, marks=pytest.mark.slow),
        pytest.param("bfloat16", torch.tanh, marks=pytest.mark.slow),
    ],
)
def test_a_layer_that_is_used_twice_is_stored_once(compiled, precision, between):
    model = Reused(between)
    inputs = [torch.randn(48, 192)]
    answers, size = compiled(model, inputs, precision)
    assert size < 1.25 * 2 * 192 * 192 * BYTES[precision]
    assert max(map(error, answers, model(*inputs))) < (1e-5 if precision == "float32" else 8e-2)


class TwoSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.rand(128, 128) + 1)

    def forward(self, x):
        return torch.special.gammainc(self.order, torch.special.gammainc(self.order, x).exp())


def test_pytorch_steps_share_their_weights(compiled):
    model, inputs = TwoSteps(), [torch.rand(128, 128)]
    (answer,), size = compiled(model, inputs)
    assert size < 1.1 * model.order.nbytes
    assert error(answer, model(*inputs)) < 1e-5


def test_tensors_overlap_only_where_that_is_asked_for(tmp_path):
    whole = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
    unaligned, differs_late = whole[0, 1:], np.append(whole[0, :-1], np.float32(-1))
    arrays = [whole[1], whole, whole[:2], whole.view(np.int32), whole[:0], unaligned, differs_late]
    for may_overlap, written in (True, [whole, unaligned, differs_late]), (False, arrays):
        save_weights(tmp_path, "segment", arrays, may_overlap)
        assert 0 <= stored_bytes(tmp_path) - sum(each.nbytes for each in written) < ALIGNMENT
        for loaded, array in zip(map_weights(tmp_path, "segment"), arrays, strict=True):
            np.testing.assert_array_equal(loaded, array, strict=True)
            assert loaded.ctypes.data % ALIGNMENT == 0


def test_a_tie_changes_no_task(imported, host_target, tmp_path):
    class Apart(Tied):
        def forward(self, tokens):
            states = self.words(tokens).tanh()
            return states, states @ (self.words.weight + 1).T

    tied, apart = (imported(model, tokens()) for model in (Tied(), Apart()))
    assert extract(tied, host_target, "auto", tmp_path) == extract(
        apart, host_target, "auto", tmp_path
    )
