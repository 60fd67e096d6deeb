"""Failures are rows."""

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
def failed(new_finished):
    """The tests that share it leave its results as they are."""
    project = new_finished()
    more = [project.model("Raises"), project.model("Crashes")]
    project.configure(models=project.config["models"] + more)
    project.snakemake(passes=False)
    return project


def test_each_model_gets_a_true_row_and_the_report_is_written(failed):
    rows = failed.tvm_rows()
    statuses = {model: row["status"] for model, row in rows.items()}
    assert statuses == {"small": "pass", "raises": "fail_load", "crashes": "fail_export"}
    assert [model for model, row in rows.items() if row["bundle"]] == ["small"]
    assert "no luck with <script>$(date)" in rows["raises"]["reason"]
    assert "SIGABRT" in rows["crashes"]["reason"]
    assert "model.py" in (failed.results / "logs" / "export" / "crashes.log").read_text()
    assert "no luck with <script>" not in (failed.results / "report" / "index.html").read_text()


def test_the_bundle_that_passed_loads_silently_and_its_benchmark_warned_of_nothing(first_run):
    with warnings.catch_warnings(action="error", category=AccuracyWarning):
        tunemill.load(first_run.results / first_run.tvm_rows()["small"]["bundle"])
    (log,) = first_run.results.glob("logs/benchmark/*/host/small.log")
    assert "AccuracyWarning" not in log.read_text()


def test_a_second_run_repeats_the_verdict_and_no_work_and_json_gives_only_the_rows(failed):
    before = failed.job_dates()
    command = [sys.executable, "-m", "tunemill", "run", "--json"]
    done = subprocess.run(command, cwd=failed.folder, capture_output=True)
    assert (done.returncode, json.loads(done.stdout)) == (1, failed.table("results"))
    assert failed.job_dates() == before
    *_, reason, log = done.stderr.decode().splitlines()
    assert reason.startswith("crashes: fail_export: ") and "SIGABRT" in reason
    assert log == "Log: my résults/logs/export/crashes.log"


def test_retry_takes_up_only_what_failed(failed):
    output = failed.tunemill("run", "--retry-failed", "--dry-run")
    assert "Stale: export raises: it failed" in output
    assert "Exporting raises" in output
    assert "Exporting small" not in output


@pytest.mark.slow
def test_a_hang_is_a_timeout_and_only_an_unexpected_one_fails_the_run(finished):
    finished.configure(
        models=[finished.model("Hangs")],
        limits={"export_minutes": 0.01},
        expected_failures=["path:model.py,class:hang*"],
    )
    finished.snakemake()
    (row,) = finished.table("results")  # the model that was removed has left the report
    assert (row["model"], row["status"]) == ("hangs", "timeout")
    assert "0.01 min" in row["reason"]
    assert finished.table("trials") == []

    exported = f"{finished.results.name}/models/hangs/export"
    for artifact in (finished.bundle("hangs"), exported):
        assert "export ended as timeout" in finished.snakemake(artifact, passes=False)
        assert not (finished.folder / artifact).exists()


@pytest.mark.slow
def test_custom_operators_stay_in_pytorch(project):
    project.configure(models=[project.model("Custom")], tuning={"trials": 0})
    project.snakemake()
    assert project.tvm_rows()["custom"]["fallback_ops"] == 2


def test_wrong_weights_give_fail_accuracy_no_speedup_and_a_failed_run(finished):
    imported = finished.results / "models" / "small" / "import"
    (segment,) = (path.stem for path in imported.glob("*.weights"))
    save_weights(imported, segment, [array * 1.01 for array in map_weights(imported, segment)])
    shutil.rmtree(finished.results / "bundles")

    # A run would notice the change and import the model again.
    finished.tunemill("stage", "compile", "small")
    assert "fail_accuracy" in finished.tunemill("stage", "benchmark", "small", passes=False)
    finished.tunemill("stage", "report")
    assert "1 did not pass (small)" in finished.tunemill("stage", "verdict", passes=False)
    row = finished.tvm_rows()["small"]
    assert (row["status"], row["speedup"]) == ("fail_accuracy", None)
    with pytest.warns(AccuracyWarning, match="gave wrong answers") as caught:
        tunemill.load(finished.results / row["bundle"])
    assert row["reason"] in str(caught.pop(AccuracyWarning).message)
