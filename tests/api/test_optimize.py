"""`tunemill.optimize`, from a real Jupyter kernel and from here."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from torch import nn

import tunemill
from tunemill.errors import ModelError, TunemillError

QUICK = {"against": [], "benchmark": {"warmup": 1, "repeat": 6, "serving_seconds": 0}}
MODEL = """
import torch, tunemill

SCALE = 3.0

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(64, 128), torch.nn.Dropout()
        self.tags = {"one", "two", "three", "four"}

    def forward(self, x):
        return self.dropout(self.layer(x)).relu() * SCALE

torch.manual_seed(0)
model, x = Net(), torch.randn(24, 64)
"""
CHECKS = """
assert model.training and all(each.requires_grad for each in model.parameters())
assert torch.equal(torch.get_rng_state(), state)
other = torch.randn(24, 64)
torch.testing.assert_close(fast(other), copy.deepcopy(model).eval()(other))
assert fast.bundle_calls == 1 and (fast.bundle / "libmodel.so").is_file()
assert tunemill.read_results("results").equals(fast.results)
"""
AGAIN = """
journals = lambda: {each: each.read_text() for each in Path("results/tuning").rglob("*.jsonl")}
before = journals()
assert '"trial"' in "".join(before.values())
assert optimize().bundle == fast.bundle and journals() == before
"""


def test_a_model_from_a_notebooks_cell_is_optimized_and_called(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    call = f"""
import copy
from pathlib import Path
state = torch.get_rng_state()
optimize = lambda: tunemill.optimize(model, x, trials=2, lock_dir="{tmp_path}", **{QUICK})
fast = optimize()
"""
    cells = [MODEL, call, CHECKS, "fast.results", AGAIN]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    first, second = ("".join(x.text for x in notebook.cells[at].outputs) for at in (1, 4))
    assert "Exporting Net-" in first and "Tuning" in first and "Bundle: results/bundles" in first
    assert len(first.splitlines()) <= 25 and "\x1b" not in first
    assert "Exporting" not in second and "Bundle: " in second
    table = notebook.cells[3].outputs[0].data["text/html"]
    assert "<table" in table and "<td>tvm</td>" in table and "<td>pass</td>" in table
    assert {each.name for each in tmp_path.iterdir() if each.is_dir()} == {"results"}


def test_two_processes_save_a_model_alike(tmp_path):
    script = f"""{MODEL}
import pathlib, sys
from tunemill.api.saving import save
save(model, pathlib.Path(sys.argv[1]), "")
"""
    children = [
        subprocess.Popen(
            [sys.executable, "-c", script, tmp_path / seed],
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    ]
    assert [child.wait() for child in children] == [0, 0]
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        (torch.ones(4), {"minuets": 1}, "did you mean 'minutes'"),
        (torch.ones(4), {"precision": "int4"}, "did you mean 'int8'"),
        (torch.ones(4), {"precision": ["int8"]}, "one bundle"),
        (torch.ones(4), {"name": "../up"}, "cannot be a name"),
        (torch.ones(4), {"data": 3}, "`data` is a int"),
        (torch.ones(4), {"data": "missing.npz"}, "there is no file"),
        (["a sentence"], {}, "need a tokenizer"),
    ],
)
def test_bad_settings_get_one_error_before_any_job(tmp_path, inputs, settings, message):
    with pytest.raises(TunemillError, match=message):
        tunemill.optimize(nn.Linear(4, 4), inputs, results=tmp_path, **settings)
    assert not (tmp_path / "outcomes").exists()


def test_inputs_that_do_not_fit_forward_are_refused(tmp_path):
    with pytest.raises(TunemillError, match="do not fit forward"):
        tunemill.optimize(nn.Bilinear(4, 4, 4), torch.ones(4), results=tmp_path)


def test_a_model_that_cannot_be_pickled_says_what_is_in_the_way(tmp_path):
    model = nn.Linear(4, 4)
    model.lock = threading.Lock()
    with pytest.raises(TunemillError, match=r"cannot be pickled.*lock"):
        tunemill.optimize(model, torch.ones(4), results=tmp_path)


@pytest.mark.slow
def test_state_in_a_scripts_class_is_found_and_raised_with_the_log(tmp_path):
    class Counter(nn.Module):
        __module__, calls = "__main__", 0

        def forward(self, x):
            type(self).calls += 1
            return x * type(self).calls

    with pytest.raises(ModelError, match=r"fail_export.*Counter\.calls") as raised:
        tunemill.optimize(Counter(), torch.ones(4), results=tmp_path, trials=0, **QUICK)
    assert Path(str(raised.value).rpartition("see ")[2]).is_file() and Counter.calls == 0


@pytest.mark.slow
def test_live_data_and_a_live_metric_calibrate_int8(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
    rows = torch.randn(64, 128)
    wanted = model(rows).detach()

    def agreement(candidate):
        return torch.cosine_similarity(candidate(rows), wanted).mean()

    loader = torch.utils.data.DataLoader(torch.randn(256, 128), batch_size=16)
    settings = {"precision": "int8", "data": loader, "quality": agreement, "trials": 0} | QUICK
    fast = tunemill.optimize(model, rows[:16], results=tmp_path, **settings)
    tvm = fast.results.set_index("runner").loc["tvm"]
    assert tvm.precision == "int8" and 0.99 < tvm.quality < 1
    assert torch.cosine_similarity(fast(rows[:16]), wanted[:16]).min() > 0.99
