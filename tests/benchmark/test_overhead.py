import json

import pytest
import torch
from typer.testing import CliRunner

from tunemill.benchmark.measurement import RunnerResult
from tunemill.cli import app
from tunemill.errors import TunemillError
from tunemill.profiling.overhead import overhead_of


def timed(*block_us):
    return RunnerResult(runner="eager", status="pass", blocks=[[us / 1000] for us in block_us])


def test_a_call_and_an_operator_get_their_own_costs():
    """A call costs 10 us and an operator 2, so one operator takes 12 and a chain of 40 takes 90."""
    row = overhead_of(timed(12, 11, 13), timed(90, 89, 92), length=40)
    assert (row.call_us, row.operator_us) == pytest.approx((10, 2))
    assert (row.one_operator_us, row.chain_us, row.note) == (
        pytest.approx(12),
        pytest.approx(90),
        None,
    )


@pytest.mark.parametrize("chain_us", [(12.1, 12.1, 12.1), (6, 15, 40)])
def test_a_chain_that_is_not_clearly_slower_gives_no_cost_per_operator(chain_us):
    row = overhead_of(timed(12, 12, 12), timed(*chain_us), length=40)
    assert (row.call_us, row.operator_us) == (pytest.approx(12), None)
    assert "the chain is fused" in row.note


def test_a_runner_that_fails_on_either_chain_gets_no_costs():
    failed = RunnerResult(runner="eager", status="fail_run", reason="it crashed")
    for pair in ((timed(12), failed), (failed, timed(90))):
        row = overhead_of(*pair, length=40)
        assert (row.status, row.note, row.call_us) == ("fail_run", "it crashed", None)


@pytest.mark.filterwarnings("ignore:`torch.jit:FutureWarning")
def test_every_runner_is_timed_and_the_traced_module_holds_the_whole_chain(
    tmp_path, threads_restored
):
    options = "--operator mul --operators 8 --warmup 3 --iterations 12 --threads 2 --json"
    arguments = [*options.split(), "--runners", "torchscript", "--print-module"]
    saved = tmp_path / "chain.pt"
    result = CliRunner().invoke(
        app, ["overhead", *arguments, "--save-module", str(saved)], catch_exceptions=False
    )

    rows = json.loads(result.stdout)
    assert [row["runner"] for row in rows] == ["tvm", "eager", "torchscript"]
    for row in rows:
        assert row["status"] == "pass"
        assert min(row["one_operator_us"], row["chain_us"], row["calls_per_second"]) > 0
    assert result.stderr.count("aten::mul") == 8
    [product] = torch.jit.load(saved)(torch.ones(1), torch.full((1,), 2.0))
    assert product.item() == 2.0**8


def test_an_unknown_runner_is_refused():
    with pytest.raises(TunemillError, match="did you mean 'openvino'"):
        CliRunner().invoke(app, ["overhead", "--runners", "eager,openvin"], catch_exceptions=False)
