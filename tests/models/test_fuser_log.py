import json
import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from tunemill.cli import app
from tunemill.errors import ModelError, TunemillError
from tunemill.models.sources.fuser_log import END, read_graphs
from tunemill.models.sources.script_graph import ScriptGraph

RECORDER = """
import torch

torch._C._jit_override_can_fuse_on_cpu(True)
torch._C._jit_set_te_must_use_llvm_cpu(False)


@torch.jit.script
def two_groups(a, b, shift: float, times: int):
    product = ((a * b + shift).relu() * times) @ b.t()
    return torch.nn.functional.gelu(product).double(), (product > 0) & (product < 1)


norm = torch.nn.BatchNorm2d(2)
norm.running_mean += torch.tensor([1.0, -2.0])
frozen = torch.jit.freeze(torch.jit.script(torch.nn.Sequential(norm, torch.nn.Tanh()).eval()))
with torch.no_grad():
    for _ in range(3):
        two_groups(torch.randn(8, 4).t(), torch.randn(4, 8), 0.5, 3)
        print("unrelated output", flush=True)
    for _ in range(3):
        frozen(torch.randn(1, 2, 3, 3))
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    (folder / "record.py").write_text(RECORDER)
    environment = os.environ | {"PYTORCH_JIT_LOG_LEVEL": ">>tensorexpr_fuser"}
    with (folder / "fuser.log").open("w") as file:
        command = [sys.executable, folder / "record.py"]
        subprocess.run(command, env=environment, stdout=file, stderr=file, check=True)
    return folder / "fuser.log"


def tunemill(*arguments):
    command = [sys.executable, "-m", "tunemill", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def subgraphs(*arguments):
    """Without a new process, for calls that time nothing."""
    return CliRunner().invoke(app, ["subgraphs", *map(str, arguments)])


def test_module_and_function_agree_on_recorded_strides(log):
    graphs = [ScriptGraph(text) for text in read_graphs(log)]
    assert len(graphs) == 3
    for graph in graphs:
        arguments = graph.example(0).args
        torch.testing.assert_close(graph.module()(*arguments), graph.function()(*arguments))
    dense = [
        each.contiguous() if torch.is_tensor(each) else each for each in graphs[0].example(0).args
    ]
    strides = [
        each.stride() for each in graphs[0].with_recorded_strides(dense) if torch.is_tensor(each)
    ]
    assert sorted(strides) == [(1, 4), (8, 1)]


def test_another_fusers_prefix_and_stray_bytes_change_no_graph(log, tmp_path):
    content = log.read_bytes().replace(b"tensorexpr_fuser.cpp", b"graph_fuser.cpp")
    content = bytes(99) + content.replace(b"unrelated", b"caf\xe9 \0 \xe2\x96")
    (tmp_path / "other.log").write_bytes(content)
    assert read_graphs(tmp_path / "other.log") == read_graphs(log)


def test_printed_constants_keep_their_values(log):
    x = torch.randn(1, 2, 3, 3)
    expected = (x - torch.tensor([1.0, -2.0]).reshape(2, 1, 1)).tanh()
    torch.testing.assert_close(ScriptGraph(read_graphs(log)[2]).module()(x), expected)


def test_graph_from_a_gpu_with_a_root_and_an_expanded_input():
    graph = ScriptGraph("""
        graph(%x : Float(3, 40, strides=[0, 1], requires_grad=1, device=cuda:0)):
          %w : Float(20, strides=[1], device=cuda:0) = prim::Constant[value=<Tensor>]()
          %root : Tensor = aten::sqrt(%x) # model.py:1:2
          %a : Tensor, %b : Tensor = prim::ConstantChunk[chunks=2, dim=1](%root)
          %y : Tensor = aten::mul(%a, %w)
          return (%y, %b)
    """)
    (x,) = graph.example(0).args
    assert x.stride() == (0, 1)
    torch.testing.assert_close(graph.module()(x)[1], x[:, 20:].sqrt())


def test_log_as_a_job_scheduler_saves_it(log, tmp_path):
    lines = log.read_text().splitlines()
    noisy = "".join(f"12:00:{n} {line}\r\nwarning: busy\r\n" for n, line in enumerate(lines))
    (tmp_path / "noisy.log").write_text(noisy, encoding="utf-8-sig")
    assert read_graphs(tmp_path / "noisy.log") == read_graphs(log)


def test_graphs_are_models(log, entries, export):
    assert [entry.name for entry in entries(f"fuser_log:{log}")] == [
        "fuser-0",
        "fuser-1",
        "fuser-2",
    ]
    assert [entry.ref for entry in entries({"model": f"fuser_log:{log}", "graphs": [0, 2]})] == [
        "0",
        "2",
    ]
    with pytest.raises(TunemillError, match="choose from 0 to 2"):
        entries({"model": f"fuser_log:{log}", "graphs": 3})
    for number in range(3):
        exported = export(f"fuser_log:{log}", graphs=number)
        case = exported.cases()[-1]
        torch.testing.assert_close(exported.program().module()(*case.inputs), case.outputs)


def test_truncated_and_empty_logs(log, tmp_path, export):
    text = log.read_text()
    (tmp_path / "cut.log").write_text(text[: text.rindex(END) - 60])
    with pytest.raises(ModelError, match="truncated inside graph 2"):
        export("fuser_log:cut.log", graphs=2)
    done = tunemill("subgraphs", tmp_path / "cut.log", "--output")
    assert done.returncode == 1 and done.stdout.count("graph(") == 2
    assert "truncated inside graph 2" in done.stderr and done.stderr.count("\n") == 1

    (tmp_path / "none.log").write_text("nothing was fused\n")
    assert "holds no graphs" in str(subgraphs(tmp_path / "none.log").exception)


def test_output_prints_the_chosen_graphs(log):
    done = subgraphs("--graphs", 0, 2, log, "--output", "--json")
    texts = read_graphs(log)
    assert json.loads(done.stdout) == [{"graph": n, "text": texts[n]} for n in (0, 2)]


@pytest.mark.slow
def test_one_bad_graph_does_not_stop_the_rest(log, tmp_path):
    (tmp_path / "bad.log").write_text(log.read_text().replace("aten::relu", "aten::made_up"))
    runners = ["--runners", "tvm", "nvfuser"]
    done = tunemill(
        "subgraphs", tmp_path / "bad.log", "--graphs", 0, 2, *runners, "--json", "--seconds", 0.1
    )
    rows = {(row["graph"], row["runner"]): row for row in json.loads(done.stdout)}
    assert done.returncode == 1
    assert "aten::made_up" in rows[0, "tvm"]["reason"] and rows[0, "tvm"]["gain"] is None
    assert rows[2, "nvfuser"]["reason"].startswith("unavailable")
    tvm, baseline = rows[2, "tvm"], rows[2, "interpreter"]
    assert tvm["status"] == "pass"
    assert tvm["gain"] == pytest.approx(baseline["median_us"] / tvm["median_us"])


@pytest.mark.slow
def test_every_graph_under_every_runner(log):
    done = tunemill("subgraphs", log, "--json", "--seconds", 0.1)
    rows = json.loads(done.stdout)
    assert done.returncode == 0
    passed = {(row["graph"], row["runner"]) for row in rows if row["status"] == "pass"}
    assert passed >= {
        (n, runner) for n in range(3) for runner in ("interpreter", "inductor", "tvm")
    }


@pytest.mark.slow
def test_graphs_pass_through_the_workflow(log, tmp_path):
    import pandas as pd

    config = {
        "models": [f"fuser_log:{log}"],
        "lock_dir": str(tmp_path),
        "tuning": {"trials": 0},
        "benchmark": {"against": ["eager"], "warmup": 1, "repeat": 6, "serving_seconds": 0},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    done = tunemill("run", "--directory", tmp_path)
    assert done.returncode == 0, done.stderr
    results = pd.read_parquet(tmp_path / "results/report/results.parquet")
    assert list(results[results.runner == "tvm"].status) == ["pass"] * 3
