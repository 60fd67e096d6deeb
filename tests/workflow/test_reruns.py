"""One project's life: a miniature run of every stage, then one change at a time.

The tests share the project and run in order. The last ones stop before the benchmark, which
keeps them quick.
"""

import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import tunemill
from tunemill.outcome import Outcome
from tunemill.pipeline.jobs import Job
from tunemill.pipeline.run import Run
from tunemill.pipeline.stale import why_stale

TUNE_ONLY = ("--config", "mode=tune")
PLANNING = {"plan", "merge", "verdict"}


def front_stages(model):
    return {f"export {model}", f"import {model}", f"extract {model}"}


def back_stages(model):
    return {f"compile {model}", f"benchmark {model}", "report", "verdict"}


def set_weights(project, seed):
    generator = np.random.default_rng(seed)
    shapes = {"layer.weight": (128, 64), "layer.bias": (128,)}
    weights = {name: generator.standard_normal(shape, "float32") for name, shape in shapes.items()}
    safetensors.numpy.save_file(weights, project.folder / "small.safetensors")
    return weights


def assert_bundle_computes(project, weights):
    x = np.random.default_rng(5).standard_normal((24, 64), "float32")
    expected = np.maximum(x @ weights["layer.weight"].T + weights["layer.bias"], 0)
    model = tunemill.load(project.results / project.tvm_rows()["small"]["bundle"])
    np.testing.assert_allclose(model(x), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.weights = set_weights(project, seed=1)
    project.configure(models=[project.model("Small", weights="small.safetensors")])
    project.first_jobs = project.jobs_run_by()
    return project


def test_first_run_tunes_checks_and_reports(project):
    expected = {"resolve", "tune"} | front_stages("small") | PLANNING | back_stages("small")
    assert project.first_jobs == expected
    rows = project.table("results")
    assert [(row["runner"], row["status"]) for row in rows] == [("tvm", "pass"), ("eager", "pass")]
    assert rows[0]["speedup"] > 0
    assert any(kernel["tuned"] for kernel in project.table("kernels"))
    assert list(project.trial_counts().values()) == [3]
    assert len(project.table("trials")) == 3
    assert_bundle_computes(project, project.weights)


def test_second_run_has_nothing_to_do_even_without_snakemakes_records(project):
    assert "Nothing to be done" in project.snakemake()
    shutil.rmtree(project.folder / ".snakemake")
    (project.folder / "model.py").touch()
    assert "Nothing to be done" in project.snakemake()


def test_benchmark_setting_reruns_the_benchmark_and_report_alone(project):
    project.configure(benchmark=project.config["benchmark"] | {"repeat": 8})
    assert project.jobs_run_by() == {"benchmark small", "report", "verdict"}
    assert sum(row["runner"] == "tvm" for row in project.table("samples")) == 8


def test_an_installed_or_upgraded_peer_makes_the_benchmark_stale(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    run = Run.read(project.results / "run.json")
    job = Job("benchmark", run.machine, "host", "small")
    assert why_stale(run, job) is None
    saved = job.outcome(run).read_bytes(), job.outcome(run).stat().st_mtime_ns
    outcome = Outcome.read(job.outcome(run))
    outcome.model_copy(update={"peers": {"openvino": None}}).write(job.outcome(run))
    assert "peer" in why_stale(run, job)
    job.outcome(run).write_bytes(saved[0])
    os.utime(job.outcome(run), ns=(saved[1], saved[1]))


@pytest.mark.slow
def test_new_weights_recompile_and_tune_nothing(project):
    trials = project.journaled_trials()
    project.weights = set_weights(project, seed=2)
    assert project.jobs_run_by() == front_stages("small") | PLANNING | back_stages("small")
    assert project.journaled_trials() == trials
    assert_bundle_computes(project, project.weights)


def test_deleted_database_is_rebuilt_from_the_journals(project):
    trials = project.journaled_trials()
    records = project.results / "database" / "host" / "database_tuning_record.json"
    before = records.read_bytes()
    shutil.rmtree(records.parent)
    assert project.jobs_run_by() == PLANNING | {"report"}
    assert records.read_bytes() == before
    assert project.journaled_trials() == trials


def test_deleted_journals_are_rebuilt_from_the_database(project):
    counts = project.trial_counts()
    shutil.rmtree(project.results / "tuning")
    assert project.jobs_run_by(*TUNE_ONLY) == PLANNING
    assert project.trial_counts() == counts


@pytest.mark.slow
def test_deleted_library_is_compiled_again(project):
    library = next((project.results / "bundles" / "host" / "small").glob("*.so"))
    library.unlink()
    assert project.jobs_run_by() == back_stages("small")
    assert_bundle_computes(project, project.weights)


@pytest.mark.slow
def test_new_model_tunes_only_what_is_new_and_leaves_the_other_alone(project):
    before = project.trial_counts()
    project.configure(models=[*project.config["models"], project.model("Larger")])
    expected = front_stages("larger") | PLANNING | {"tune"} | back_stages("larger")
    assert project.jobs_run_by() == expected
    added = dict(project.trial_counts().items() - before.items())
    assert list(added.values()) == [3]
    assert not added.keys() & before.keys()


@pytest.mark.slow
def test_larger_budget_adds_trials_to_the_old_ones(project):
    before = project.journaled_trials()
    project.configure(tuning={"trials_per_task": 5})
    assert project.jobs_run_by(*TUNE_ONLY) == PLANNING | {"tune"}
    after = project.journaled_trials()
    assert sorted(map(len, after.values())) == [5, 5]
    assert all(after[task][:3] == trials for task, trials in before.items())


@pytest.mark.slow
def test_smaller_budget_adds_none(project):
    trials = project.journaled_trials()
    project.configure(tuning={"trials_per_task": 2})
    assert project.jobs_run_by(*TUNE_ONLY) == PLANNING
    assert project.journaled_trials() == trials


@pytest.mark.slow
def test_edited_model_file_is_noticed(project):
    trials = project.journaled_trials()
    project.configure(models=project.config["models"][:1])
    source = project.folder / "model.py"
    source.write_text(source.read_text().replace("manual_seed(0)", "manual_seed(1)"))
    assert project.jobs_run_by(*TUNE_ONLY) == front_stages("small") | PLANNING
    assert project.journaled_trials() == trials
