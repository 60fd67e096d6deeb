"""The lowered graph as a file: extract writes it, compile reads it, and a person prints it."""

import json
import shutil

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tunemill
from tunemill.cli import app
from tunemill.compile.stage import compile_bundle
from tunemill.errors import TunemillError
from tunemill.extract.lowered import LOWERED_FILE
from tunemill.extract.stage import extract


class Pair(nn.Module):
    """Its two products become one, whose weights are stacked."""

    def __init__(self):
        super().__init__()
        self.value, self.gate = nn.Linear(512, 64), nn.Linear(512, 64)
        self.order = torch.arange(128).flip(0)

    def forward(self, x):
        return torch.cat([self.value(x), self.gate(x)], 1)[:, self.order]


MODEL, INPUT = Pair(), torch.randn(1, 512)


@pytest.fixture(scope="module")
def folders(imported, host_target, tmp_path_factory):
    folder, lowered = imported(MODEL, INPUT), tmp_path_factory.mktemp("lowered")
    return folder, lowered, extract(folder, host_target, "auto", lowered)


def test_compile_needs_the_imported_weights_but_not_the_relax_module(
    folders, host_target, tmp_path
):
    imported, lowered, _ = folders
    shutil.copytree(imported, tmp_path / "import", ignore=shutil.ignore_patterns("*.relax.json"))
    compile_bundle(tmp_path / "import", lowered, host_target, None, tmp_path / "bundle")
    answer = tunemill.load(tmp_path / "bundle")(INPUT)
    torch.testing.assert_close(answer, MODEL(INPUT), rtol=1e-4, atol=1e-4)
    assert sum(file.stat().st_size for file in lowered.iterdir()) < MODEL.gate.weight.nbytes


def test_extracting_again_writes_the_same_bytes(folders, host_target, tmp_path):
    imported, lowered, _ = folders
    extract(imported, host_target, "auto", tmp_path)
    assert (tmp_path / LOWERED_FILE).read_bytes() == (lowered / LOWERED_FILE).read_bytes()


def test_the_command_prints_the_calls_in_order(folders):
    _, lowered, tasks = folders
    rows = json.loads(CliRunner().invoke(app, ["graph", str(lowered), "--json"]).stdout)
    assert [row["task"] for row in rows] == [use.task.id for use in tasks.tasks]
    product, concat, *_ = rows
    assert (product["kernel"], product["precision"]) == ("product_2x1x512x64", "float32")
    assert [each.split()[1] for each in product["inputs"][:2]] == [
        "float32[2x1x512]",
        "float32[2x512x64]",
    ]
    assert {each.split()[0] for each in concat["inputs"]} == {product["outputs"][0].split()[0]}
    assert product["task"] in CliRunner().invoke(app, ["graph", str(lowered)]).stdout


def test_the_command_names_the_folder_that_it_wants(tmp_path):
    with pytest.raises(TunemillError, match="results/lowered/TARGET/MODEL"):
        CliRunner().invoke(app, ["graph", str(tmp_path)], catch_exceptions=False)
