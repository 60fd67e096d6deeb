import json

import pandas as pd
import pytest
from typer.testing import CliRunner

from tunemill.cli import app
from tunemill.errors import TunemillError
from tunemill.report.compare import compare_runs


@pytest.fixture
def run(new_results):
    """Writes a run's tables. A model is (tuned ms, eager ms), or None if it failed."""

    def write(name, seed=0, machine="desk", noise=0.03, **models):
        results = new_results(name, seed, machine)
        for model, latencies in models.items():
            if latencies is None:
                results.failed(model)
            else:
                results.timed(model, noise, tvm=latencies[0], eager=latencies[1])
        return results.write_tables()

    return write


def outcomes(old, new, **options):
    comparison = compare_runs(old, new, threshold=0.1, **options)
    return {change.model: change.outcome for change in comparison.changes}


@pytest.mark.parametrize("seed", range(5))
def test_noise_passes_and_a_fifth_slower_fails(run, seed):
    old = run("old", seed, same=(10, 30), slow=(10, 30))
    new = run("new", seed + 100, same=(10, 30), slow=(12, 30))
    assert outcomes(old, new) == {"same": "unchanged", "slow": "slower"}


def test_each_kind_of_change_and_the_exit_status(run):
    old = run("old", breaks=(5, 9), goes=(5, 9), mends=None, stays=None, gains=(5, 9))
    new = run("new", breaks=None, comes=(5, 9), mends=(5, 9), stays=None, gains=(3, 9))
    result = CliRunner().invoke(app, ["compare", str(old), str(new), "--json"])

    assert result.exit_code == 1
    rows = {row["model"]: (row["outcome"], row["regression"]) for row in json.loads(result.stdout)}
    assert rows == {
        "breaks": ("stopped passing", True),
        "goes": ("vanished", True),
        "mends": ("mended", False),
        "stays": ("still failing", False),
        "gains": ("faster", False),
        "comes": ("new", False),
    }
    same = CliRunner().invoke(app, ["compare", str(new), str(new)])
    assert (same.exit_code, same.stdout.splitlines()[-1]) == (0, "No regression.")


def test_a_slowdown_that_the_peers_share_is_the_machines(run):
    old, new = run("old", net=(10, 30)), run("new", 1, net=(13, 39))
    assert outcomes(old, new) == {"net": "unchanged"}
    assert outcomes(old, new, absolute=True) == {"net": "slower"}


def test_peers_that_share_only_part_of_a_slowdown_do_not_excuse_it(run):
    old, new = run("old", noise=0.01, net=(10, 30)), run("new", 1, noise=0.01, net=(12, 33))
    assert outcomes(old, new) == {"net": "slower"}


def test_a_slowdown_shows_through_noise_that_the_peers_share_round_by_round(run):
    folders = [run("old", net=(10, 30)), run("new", 1, net=(12, 30))]
    for folder in folders:
        path = folder / "report" / "samples.parquet"
        table = pd.read_parquet(path)
        table.assign(time_ms=table.time_ms * 1.5 ** (table.block % 3 - 1)).to_parquet(path)
    assert outcomes(*folders) == {"net": "slower"}
    assert outcomes(*folders, absolute=True) == {"net": "unchanged"}


def test_a_dynamic_model_is_compared_sample_by_sample(run, new_results):
    def sampled(name, **latencies):
        results = new_results(name)
        for shape, latency in latencies.items():
            results.timed("net", shape=shape, tvm=latency, eager=30)
        return results.write_tables()

    one, two, failed = sampled("one", a=5), sampled("two", a=5, b=9), run("failed", net=None)
    assert outcomes(one, two) == {"net (a)": "unchanged", "net (b)": "new"}
    assert outcomes(two, one) == {"net (a)": "unchanged", "net (b)": "vanished"}
    assert set(outcomes(failed, two).values()) == {"mended"}
    assert set(outcomes(two, failed).values()) == {"stopped passing"}


def test_a_slowdown_within_the_noise_passes(run):
    old, new = run("old", noise=0.5, net=(10, 30)), run("new", noise=0.5, net=(11.5, 30))
    [change] = compare_runs(old, new, threshold=0.1).changes
    assert (change.outcome, change.note) == ("unchanged", "within the noise")


def test_other_machines_are_named_and_judged_against_their_peers(run):
    old = run("old", fine=(10, 30), slow=(10, 30))
    new = run("new", machine="rack", fine=(5, 15), slow=(7, 15))
    assert outcomes(old, new) == {"fine": "unchanged", "slow": "slower"}
    [note] = compare_runs(old, new, threshold=0.1).notes
    assert "machines differ (desk, then rack)" in note


def test_one_name_for_two_processors_is_two_machines(run, new_results):
    results = new_results("new")
    results.processor = "Older Processor"
    results.timed("net", tvm=20, eager=60)
    results.write_tables()
    [note] = compare_runs(run("old", net=(10, 30)), results.root, threshold=0.1).notes
    assert "machines differ (Test Processor, then Older Processor)" in note


def test_a_mistake_is_no_regression(tmp_path):
    result = CliRunner().invoke(app, ["compare", str(tmp_path), str(tmp_path)])
    assert (result.exit_code, "is missing" in result.stderr) == (2, True)


def test_tables_that_a_user_has_saved_again_still_read(run):
    old, new = run("old", a=(10, 30), b=(10, 30)), run("new", a=(10, 30), b=(10, 30), c=None)
    for name in ("results", "samples"):
        path = new / "report" / f"{name}.parquet"
        table = pd.read_parquet(path)
        table[table.model != "a"].astype({"runner": "category"}).to_parquet(path)
    assert outcomes(old, new / "report") == {"a": "vanished", "b": "unchanged", "c": "new"}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("results.parquet", None, "is missing"),
        ("samples.parquet", "PAR1", "not a whole samples table"),
        ("manifest.json", '{"format": "tunemill-report", "version": 99}', "upgrade tunemill"),
    ],
)
def test_damaged_results_get_one_line(run, file, content, message):
    old = run("old", net=(10, 30))
    (old / "report" / file).unlink()
    if content:
        (old / "report" / file).write_text(content)
    with pytest.raises(TunemillError, match=message):
        compare_runs(old, old, threshold=0.1)
