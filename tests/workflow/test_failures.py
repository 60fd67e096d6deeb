"""Failures are rows. The tests share one project and run in order."""

import json
import shutil
import subprocess
import sys
import warnings

import pytest

import tunemill
from tunemill.bundle.weights import map_weights, save_weights
from tunemill.errors import AccuracyWarning


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.configure(
        models=[project.model(name) for name in ("Hangs", "Small", "Raises", "Crashes")],
        tuning={"trials": 0},
        limits={"export_minutes": 1.25},
    )
    project.snakemake(passes=False)
    return project


def test_each_model_gets_a_true_row_and_the_report_is_written(project):
    rows = project.tvm_rows()
    statuses = {model: row["status"] for model, row in rows.items()}
    assert statuses == {
        "small": "pass",
        "raises": "fail_load",
        "crashes": "fail_export",
        "hangs": "timeout",
    }
    assert "no luck with <script>$(date)" in rows["raises"]["reason"]
    assert "SIGABRT" in rows["crashes"]["reason"]
    assert "1.25 min" in rows["hangs"]["reason"]
    assert "model.py" in (project.results / "logs" / "export" / "crashes.log").read_text()
    assert "no luck with <script>" not in (project.results / "report" / "index.html").read_text()
    assert project.table("trials") == []


def test_the_bundle_that_passed_loads_silently_and_its_benchmark_warned_of_nothing(project):
    with warnings.catch_warnings(action="error", category=AccuracyWarning):
        tunemill.load(project.results / project.tvm_rows()["small"]["bundle"])
    (log,) = project.results.glob("logs/benchmark/*/host/small.log")
    assert "AccuracyWarning" not in log.read_text()


def test_a_second_run_repeats_the_verdict_and_no_work(project):
    assert project.jobs_run_by(passes=False) == set()


def test_json_gives_the_rows_and_nothing_else(project):
    command = [sys.executable, "-m", "tunemill", "run", "--json"]
    done = subprocess.run(command, cwd=project.folder, capture_output=True)
    assert (done.returncode, json.loads(done.stdout)) == (1, project.table("results"))


def test_retry_takes_up_only_what_failed(project):
    output = project.tunemill("run", "--retry-failed", "--dry-run")
    assert "Stale: export (3): it failed" in output
    assert "Exporting raises" in output
    assert "Exporting small" not in output


def test_a_removed_model_leaves_the_report_and_expected_failures_do_not_fail_the_run(project):
    project.configure(
        models=project.config["models"][1:], expected_failures=["path:model.py,class:crashes", "r*"]
    )
    assert project.jobs_run_by() == {"plan", "merge", "report", "verdict"}
    assert set(project.tvm_rows()) == {"small", "raises", "crashes"}


@pytest.mark.slow
def test_custom_operators_stay_in_pytorch(new_project):
    project = new_project()
    project.configure(models=[project.model("Custom")], tuning={"trials": 0})
    project.snakemake()
    assert project.tvm_rows()["custom"]["fallback_ops"] == 2


def test_wrong_weights_give_fail_accuracy_no_speedup_and_a_failed_run(project):
    imported = project.results / "models" / "small" / "import"
    (segment,) = (path.stem for path in imported.glob("*.weights"))
    save_weights(imported, segment, [array * 1.01 for array in map_weights(imported, segment)])
    shutil.rmtree(project.results / "bundles")

    project.snakemake(passes=False)
    row = project.tvm_rows()["small"]
    assert (row["status"], row["speedup"]) == ("fail_accuracy", None)
    with pytest.warns(AccuracyWarning, match="gave wrong answers") as caught:
        tunemill.load(project.results / row["bundle"])
    assert row["reason"] in str(caught.pop(AccuracyWarning).message)
