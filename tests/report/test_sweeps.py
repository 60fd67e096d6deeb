import re

import pytest

import tunemill
from tunemill.report.compare import compare_runs
from tunemill.report.ending import ENDING_FILE, Ending
from tunemill.report.findings import read_findings, total


def swept(results, slow_point=None):
    results.timed("plain", tvm=10, eager=30)
    for batch in (1, 4, 16):
        for precision, ms in (("float32", 2.0), ("int8", 0.5)):
            results.timed(
                "net",
                point={"batch_size": batch, "precision": precision},
                shape=f"{batch}x8",
                facts={"items": batch, "precision": precision},
                rows={"tvm": {"precision": precision}},
                tvm=ms * batch * (2 if (batch, precision) == slow_point else 1),
                eager=batch,
            )
    return results


def test_a_sweep_is_one_model_with_a_row_for_each_point_and_is_not_averaged(results):
    rows = tunemill.read_results(swept(results).write()).query("runner == 'tvm'")
    assert list(rows.model) == ["plain", *["net"] * 6]
    assert list(rows.sweep[1:3]) == ["batch 1, float32", "batch 1, int8"]
    assert rows.bundle.nunique() == 7
    assert total(read_findings(results.run())).against_best_peer == pytest.approx(3, rel=0.03)
    headline = Ending.read(results.report / ENDING_FILE).headline
    low, high = re.search(r"net has ([\d.]+)x to ([\d.]+)x", headline).groups()
    assert (float(low), float(high)) == pytest.approx((0.5, 2), rel=0.05)
    page = (results.report / "index.html").read_text()
    assert "net: latency against throughput" in page and page.count(">batch 16</text>") == 2


def test_compare_pairs_each_point_with_its_own(new_results):
    old = swept(new_results("old")).write_tables()
    new = swept(new_results("new"), slow_point=(4, "int8")).write_tables()
    changes = compare_runs(old, new, threshold=0.1).changes
    assert len(changes) == 7
    assert [each.model for each in changes if each.regression] == ["net (batch 4, int8)"]


def test_a_verdict_says_when_noise_could_explain_it(results):
    results.timed("close", noise=0.3, tvm=10, eager=11)
    results.timed("far", noise=0.3, tvm=1, eager=20)
    results.timed("steady", tvm=10, eager=11)
    ending = Ending.read(results.write() / "report" / ENDING_FILE)
    close, far, steady = (row["verdict"] for row in ending.verdicts)
    assert "too noisy" in close and far == steady == "faster"
    for name in ("index.html", "summary.md"):
        assert (results.report / name).read_text().count(close) == 1
