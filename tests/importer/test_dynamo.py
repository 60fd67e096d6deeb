"""Models that torch.export refuses, and the torch.compile backend."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from tunemill.bundle.program import PROGRAM_FILE, Program
from tunemill.config.tuning import TuningConfig
from tunemill.errors import ModelError, TunemillError
from tunemill.export.exported import Exported
from tunemill.importer.converters import CONVERTERS
from tunemill.importer.converters.registry import Converter
from tunemill.importer.stage import find_wrong_operator, import_model
from tunemill.kernels.expression import OPERATORS
from tunemill.paths import Layout
from tunemill.torch_compile import _find_database

GATED = """
def squash(x):
    return torch.tanh(x)

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        if x.abs().max() > 100:
            return self.linear(-x).relu()
        return squash(self.linear(x))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, x):
        return {"y": self.layers(x)}

    def get_example_inputs(self):
        return (torch.randn(2, 4),)
"""

CALL_ELSEWHERE = """
import sys, warnings, torch, tunemill
model = tunemill.load(sys.argv[1])
(usual, usual_answer), (rare, rare_answer) = torch.load(sys.argv[2])
for x, answer, warns in ((usual, usual_answer, False), (rare, rare_answer, True)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(model(x), answer)
    assert any("runs in PyTorch" in str(each.message) for each in caught) == warns, caught
"""


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_a_model_that_branches_on_data_runs_without_its_source(exported, host_target, tmp_path):
    from tunemill.bundle.manifest import verify_bundle
    from tunemill.compile.stage import extract_and_compile

    export = exported(GATED)
    import_model(export, tmp_path / "imported")
    extract_and_compile(tmp_path / "imported", host_target, None, "auto", tmp_path / "bundle")
    manifest = verify_bundle(tmp_path / "bundle")
    assert manifest.fallback_ops > 0
    # The test and the usual arm; the arm once for each layer's weights.
    assert sum(step.kind == "tvm" for step in manifest.program.steps) == 3

    reference = Exported(export).module()
    inputs = (torch.randn(2, 4), torch.full((2, 4), 200.0))
    torch.save([(x, reference(x)) for x in inputs], tmp_path / "cases.pt")
    (tmp_path / "net.py").unlink()
    arguments = [tmp_path / "bundle", tmp_path / "cases.pt"]
    subprocess.run([sys.executable, "-c", CALL_ELSEWHERE, *arguments], check=True)


def test_a_wrong_converter_in_a_subgraph_is_named_with_its_module(exported, monkeypatch, tmp_path):
    export = exported(GATED)
    monkeypatch.setitem(CONVERTERS, torch.ops.aten.tanh.default, Converter(lambda call, x: x))
    with pytest.raises(ModelError, match=r"aten\.tanh in module layers\.0 gives wrong"):
        import_model(export, tmp_path / "imported")
    assert "aten.tanh in module layers.0" in find_wrong_operator(export)


def test_operators_between_subgraphs_are_counted(exported, tmp_path):
    code = GATED.replace("def squash", "@torch.compiler.disable\ndef squash")
    import_model(exported(code), tmp_path)
    left = [each.operator for each in Program.read(tmp_path / PROGRAM_FILE).fallbacks]
    assert (left.count("aten.tanh"), left.count("aten.linear")) == (2, 0)


def through_backend(model, results, **options):
    return torch.compile(model, backend="tunemill", options={"results": results, **options})


@torch.no_grad()
def test_the_backend_uses_the_database_and_warns_of_what_it_lacks(imported, host_target, tmp_path):
    from tunemill.database.merge import merge
    from tunemill.extract.stage import extract
    from tunemill.tune.plan import make_plan
    from tunemill.tune.stage import tune

    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU()).eval(), torch.randn(16, 32)
    layout, settings = Layout(tmp_path), TuningConfig(trials=2)
    folders = layout.tuning("host"), layout.database("host")
    tasks = {"model": extract(imported(model, x)[0], host_target, "auto", tmp_path / "lowered")}
    for batch in make_plan(tasks, host_target, settings, *folders).batches:
        tune(batch, host_target, settings, None, *folders)
    merge(folders[0], host_target, folders[1])

    fast = through_backend(model, tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no tuning record")
        torch.testing.assert_close(fast(x), model(x))
    longer = torch.randn(24, 32)
    with pytest.warns(UserWarning, match="no tuning record"):
        torch.testing.assert_close(fast(longer), model(longer))


@pytest.mark.filterwarnings("ignore:.*no tuning record")
def test_the_backend_follows_changed_weights_and_refuses_to_train(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    fast, x = through_backend(model, tmp_path), torch.randn(2, 4)
    torch.testing.assert_close(fast(x), model(x))
    model[0].weight.data.mul_(2)
    torch.testing.assert_close(fast(x), model(x))
    model[1].running_mean += 1
    torch.testing.assert_close(fast(x), model(x))
    with pytest.raises(TunemillError, match="for inference"):
        fast(x).sum().backward()


@pytest.mark.filterwarnings("ignore:.*no tuning record")
def test_writes_and_views_hold_across_a_graph_break(tmp_path):
    def function(x):
        x.add_(1)
        y = x * 2
        row = y[0]
        torch._dynamo.graph_break()
        row.zero_()
        return y + 1

    ours, theirs = torch.ones(2, 3), torch.ones(2, 3)
    with pytest.warns(UserWarning, match="stays in PyTorch: its arguments share memory"):
        torch.testing.assert_close(through_backend(function, tmp_path)(ours), function(theirs))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*no tuning record")
def test_the_backend_checks_what_it_has_compiled(tmp_path, monkeypatch):
    def noisy(x):
        return x.tanh() + torch.rand_like(x)

    x = torch.randn(2, 3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*whole subgraph")
        through_backend(noisy, tmp_path)(x)
    monkeypatch.setitem(OPERATORS, "tanh", lambda x: x)
    with pytest.warns(UserWarning, match="stays in PyTorch: once compiled, its output 0 is off"):
        torch.testing.assert_close(through_backend(lambda x: x.tanh(), tmp_path)(x), x.tanh())


def test_a_misspelt_option_is_refused(tmp_path):
    with pytest.raises(Exception, match=r"no option 'targit'.*target"):
        through_backend(lambda x: x + 1, tmp_path, targit="host")(torch.ones(1))


def test_a_folder_without_a_database_is_not_counted(tmp_path):
    layout = Layout(tmp_path)
    for target in ("host", "board", "desk"):
        layout.database(target).mkdir(parents=True)
        layout.merged(target).touch()
    assert _find_database(layout, None) == layout.database("host")
    (layout.database("desk") / "manifest.json").touch()
    assert _find_database(layout, None) == layout.database("desk")
    (layout.database("board") / "database_tuning_record.json").touch()
    with pytest.raises(TunemillError, match="databases for board, desk;"):
        _find_database(layout, None)
    assert _find_database(layout, "board") == layout.database("board")
