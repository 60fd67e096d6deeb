import json

import pytest
import torch
from typer.testing import CliRunner

from tunemill.cli import app
from tunemill.errors import TunemillError
from tunemill.support.machine import thread_environment


@pytest.fixture
def threads_restored(monkeypatch):
    """The command sets this process to one thread."""
    for name in thread_environment(1):
        monkeypatch.setenv(name, "1")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_costs_add_up_and_the_traced_module_holds_the_whole_chain(tmp_path, threads_restored):
    options = "--operator mul --operators 40 --warmup 3 --iterations 50 --threads 2 --json"
    arguments = [*options.split(), "--runners", "torchscript", "--print-module"]
    saved = tmp_path / "chain.pt"
    result = CliRunner().invoke(
        app, ["overhead", *arguments, "--save-module", str(saved)], catch_exceptions=False
    )

    rows = json.loads(result.stdout)
    assert [row["runner"] for row in rows] == ["tvm", "eager", "torchscript"]
    for row in rows:
        assert (row["status"], row["calls_per_second"] > 0) == ("pass", True)
        if row["operator_us"] is not None:
            assert row["one_operator_us"] + 39 * row["operator_us"] == pytest.approx(
                row["chain_us"]
            )
    assert result.stderr.count("aten::mul") == 40
    [product] = torch.jit.load(saved)(torch.ones(1), torch.full((1,), 2.0))
    assert product.item() == 2.0**40


def test_an_unknown_runner_is_refused():
    with pytest.raises(TunemillError, match="did you mean 'openvino'"):
        CliRunner().invoke(app, ["overhead", "--runners", "eager,openvin"], catch_exceptions=False)
