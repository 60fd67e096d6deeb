"""Models whose code runs otherwise under a tracer than in eager, or that export cannot follow."""

import math

import pytest
import torch
from torch import nn

from tunemill.benchmark.check import check
from tunemill.benchmark.runners import eager
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.config.model import ModelSpec
from tunemill.errors import ModelError
from tunemill.export import fast_paths
from tunemill.export.exported import Exported
from tunemill.export.stage import export
from tunemill.importer.graph import trace
from tunemill.importer.stage import import_model
from tunemill.models.entries import expand

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|no tuning record|torch.jit)")

MASKS = torch.tensor(
    [
        [[0, 0, 0, 0], [0, 0, 0, 0]],
        [[0, 0, 1, 1], [0, 0, 0, 1]],
        [[1, 1, 1, 1], [0, 0, 0, 1]],
        [[1, 0, 0, 0], [0, 0, 1, 1]],
        [[1, 1, 1, 1], [0, 1, 0, 1]],
    ]
).bool()


ENCODER = """
import torch
from torch import nn

class Net(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, padding):
        return super().forward(x, src_key_padding_mask=padding)

    def get_example_inputs(self):
        return torch.randn(2, 8, 8), torch.zeros(2, 8, dtype=torch.bool)
"""


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def encoder(**options):
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer(), 1, norm, **options)


class Calling(nn.Module):
    def __init__(self, part, call=lambda part, x, mask: part(x, src_key_padding_mask=mask)):
        super().__init__()
        self.part, self.call = part, call
        self.eval()

    def forward(self, x, mask):
        return self.call(self.part, x, mask)


class Derived(nn.TransformerEncoder):
    def forward(self, x, **options):
        return super().forward(x, **options) + 1


def assert_like_eager(function, model, masks=MASKS):
    for mask in masks:
        x = torch.randn(2, 4, 8)
        torch.testing.assert_close(function(x, mask), model(x, mask), equal_nan=True)


MODELS = {
    "encoder": lambda: Calling(encoder()),
    "no mask check": lambda: Calling(encoder(mask_check=False)),
    "not nested": lambda: Calling(encoder(enable_nested_tensor=False)),
    "derived": lambda: Calling(Derived(layer(), 1)),
    "float mask": lambda: Calling(
        encoder(), lambda part, x, mask: part(x, src_key_padding_mask=mask * -0.5)
    ),
    "transformer": lambda: Calling(
        nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        lambda part, x, mask: part(x, x[:, :3], src_key_padding_mask=mask),
    ),
    "layer": lambda: Calling(layer(norm_first=True, activation=nn.GELU("tanh"))),
    "layer with a bias": lambda: Calling(
        layer(), lambda part, x, mask: part(x, torch.ones(4, 4).triu(2), mask * 1.0, True)
    ),
    "attention": lambda: Calling(
        layer().self_attn, lambda part, x, mask: part(x, x, x, mask, need_weights=False)[0]
    ),
    "attention weights": lambda: Calling(
        layer().self_attn, lambda part, x, mask: part(x, x, x, attn_mask=mask.repeat(2, 1))
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_program_follows_the_fast_paths(name):
    model = MODELS[name]()
    with fast_paths.as_in_eager():
        program = torch.export.export(model, (torch.randn(2, 4, 8), MASKS[0]))
    assert_like_eager(program.module(), model)


def test_a_padded_encoder_is_compiled_whole(imported, compiled):
    model, x = MODELS["encoder"](), torch.randn(2, 4, 8)
    folder, program = imported(model, x, MASKS[0])
    assert not program.fallbacks
    bundle = compiled(folder)
    assert_like_eager(bundle, model)
    x[MASKS[1]] = math.nan
    torch.testing.assert_close(bundle(x, MASKS[1]), model(x, MASKS[1]))


def test_a_constant_mask_that_leaves_every_query_a_key_adds_no_operator():
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    model = Calling(layer(), lambda part, x, mask: part(x, causal))
    with fast_paths.as_in_eager():
        program = torch.export.export(model, (torch.randn(2, 4, 8), MASKS[0]))
    operators = {node.target for node in trace(program).operations}
    assert torch.ops.aten.linear.default in operators and torch.ops.aten.where.self not in operators


@pytest.mark.slow
def test_a_padded_encoder_with_dynamic_shapes(tmp_path, compiled):
    (tmp_path / "net.py").write_text(ENCODER)
    axes = {"seq": {"axes": {"x": 1, "padding": 1}, "min": 30, "max": 63, "samples": [40]}}
    (entry,) = expand([ModelSpec(model="path:net.py,class:Net", dynamic=axes)], base=tmp_path)
    export(entry, tmp_path / "export")
    import_model(tmp_path / "export", tmp_path / "imported")
    bundle, model = compiled(tmp_path / "imported"), Exported(tmp_path / "export").module()
    for length in (31, 40, 57):
        x, trailing = torch.randn(2, length, 8), torch.arange(length) >= torch.tensor([[9], [30]])
        for padding in (trailing, trailing.flip(1)):
            torch.testing.assert_close(bundle(x, padding), model(x, padding))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*stays in PyTorch")
@pytest.mark.parametrize("name", ["encoder", "derived"])
def test_the_backend_follows_the_fast_paths(name, tmp_path, caplog):
    model = MODELS[name]()
    assert_like_eager(
        torch.compile(model, backend="tunemill", options={"results": tmp_path}), model
    )
    assert "stays in PyTorch" not in caplog.text


NET = """
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2 if x.sum() > 0 else x - 1

class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else x - 1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.part = {part}

    def forward(self, x):
        return {result}

    def gradient(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.linear(x).square().sum(), x)[0]

    def get_example_inputs(self):
        return (torch.randn(3, 4),)
"""


def gate(export, bundle):
    return check(lambda inputs: [bundle(*inputs)], Exported(export))


@pytest.mark.parametrize(
    ("query", "otherwise"),
    [("is_compiling", "x * 2"), ("is_dynamo_compiling", "(x * 2 if x.sum() > 0 else x)")],
)
def test_a_branch_that_every_tracer_takes_is_refused_with_its_place(
    exported, tmp_path, query, otherwise
):
    result = f"x + 1 if torch.compiler.{query}() else {otherwise}"
    with pytest.raises(ModelError, match=rf"another path.*{query}\(\) at net\.py:\d+"):
        import_model(exported(NET.format(part=None, result=result)), tmp_path)


def test_a_difference_on_a_hard_input_alone_is_refused(exported):
    result = "x * 2 if torch.compiler.is_compiling() else x.clamp(max=50) * 2"
    with pytest.raises(ModelError, match=r"another path.*large values"):
        exported(NET.format(part=None, result=result))


@pytest.mark.parametrize(
    ("part", "result", "is_whole"),
    [
        (None, "x + 1 if torch.compiler.is_exporting() else x * 2", False),
        (None, "self.gradient(x)", True),
        ("torch.jit.script(nn.Sequential(nn.Linear(4, 2)).eval())", "self.part(x)", True),
        ("torch.jit.trace(nn.Linear(4, 2), torch.ones(3, 4))", "self.part(x)", True),
        ("torch.jit.script(Branching())", "self.part(x * 3) + 1", False),
        ("torch.jit.script(scaled)", "self.part(x * 3) + 1", False),
    ],
)
def test_the_bundle_gives_what_eager_gives(
    exported, compiled, host_target, tmp_path, part, result, is_whole
):
    export = exported(NET.format(part=part, result=result))
    import_model(export, tmp_path / "imported")
    assert is_whole == (not Program.read(tmp_path / "imported" / PROGRAM_FILE).fallbacks)
    assert gate(export, compiled(tmp_path / "imported")).passed
    spec = RunnerSpec(
        runner="eager", export=export, bundle=None, target=host_target, scratch=tmp_path
    )
    (build,) = eager.settings(spec).values()
    assert check(build().run, Exported(export)).passed


def test_gradients_behind_a_branch_on_data_are_refused_early(exported):
    with pytest.raises(ModelError, match="takes gradients"):
        exported(NET.format(part=None, result="self.gradient(x if x.sum() > 0 else -x)"))


def test_state_that_is_passed_in_and_returned_works_as_the_refusal_says(imported, compiled):
    def step(x, at, cache):
        cache[at] = x
        return cache.sum(0), cache

    ours, theirs = torch.zeros(3, 4), torch.zeros(3, 4)
    bundle = compiled(imported(step, torch.ones(1, 4), torch.tensor([0]), ours)[0])
    for at in torch.arange(3)[:, None]:
        x = torch.randn(1, 4)
        (total, ours), (expected, theirs) = bundle(x, at, ours), step(x, at, theirs)
        torch.testing.assert_close(total, expected)
