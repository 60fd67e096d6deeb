"""What each change reruns, as docs/workflow.md lists it. Every test starts from a finished run."""

import os
import random
import shutil
import time

import pytest

from tunemill.bundle.manifest import verify_bundle
from tunemill.pipeline.run import Run
from tunemill.pipeline.stages import job_of

TUNE_ONLY = ("--config", "mode=tune")
NOTHING = "Nothing to be done"
PLANNING = {"plan", "merge"}


def front_stages(model):
    return {f"export {model}", f"import {model}", f"extract {model}"}


def job_in(project, stage):
    run = Run.read(project.results / "run.json")
    return job_of(run, stage, model="small", target="host")


def change_one_byte(file, position=0):
    """Its size and its date stay."""
    status, content = file.stat(), bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_first_run_tunes_checks_and_reports(first_run):
    rows = first_run.table("results")
    assert [(row["runner"], row["status"]) for row in rows] == [("tvm", "pass"), ("eager", "pass")]
    assert rows[0]["speedup"] > 0
    assert any(kernel["tuned"] for kernel in first_run.table("kernels"))
    assert list(first_run.trial_counts().values()) == [3]
    assert len(first_run.table("trials")) == 3
    first_run.assert_bundle_computes()


def test_second_run_has_nothing_to_do_even_without_snakemakes_records(finished):
    assert NOTHING in finished.snakemake()
    assert NOTHING in finished.snakemake(finished.bundle("small"))
    shutil.rmtree(finished.folder / ".snakemake")
    assert NOTHING in finished.snakemake()


def test_benchmark_setting_reruns_the_benchmark_and_report_alone(finished):
    shutil.rmtree(finished.folder / ".snakemake")
    finished.configure(benchmark=finished.config["benchmark"] | {"repeat": 8})
    page = f"{finished.results.name}/report/index.html"
    assert finished.jobs_run_by(page) == {"benchmark small", "report"}
    assert sum(row["runner"] == "tvm" for row in finished.table("samples")) == 8


def test_an_installed_or_upgraded_peer_makes_the_benchmark_stale(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    job = job_in(finished, "benchmark")
    assert job.why_stale() is None
    job.outcome().model_copy(update={"peers": {"openvino": None}}).write(job.outcome_file)
    assert "peer" in job.why_stale()


@pytest.mark.filterwarnings("ignore:.*never checked")
def test_new_weights_recompile_and_tune_nothing(finished):
    trials = finished.journaled_trials()
    finished.save_weights(finished.folder / "new.safetensors", seed=2)
    finished.configure(models=[finished.config["models"][0] | {"weights": "new.safetensors"}])
    expected = front_stages("small") | PLANNING | {"compile small"}
    assert finished.jobs_run_by(finished.bundle("small")) == expected
    assert finished.journaled_trials() == trials
    finished.assert_bundle_computes()


@pytest.mark.slow
def test_a_models_files_count_by_their_contents(project):
    project.save_weights(project.folder / "{w} $(date).safetensors", seed=0)
    project.configure(models=[project.model("Small", weights="{w} $(date).safetensors")])
    exported = f"{project.results.name}/models/small/export"
    assert project.jobs_run_by(exported) == {"export small"}
    for name in ("model.py", "{w} $(date).safetensors"):
        (project.folder / name).touch()
    shutil.rmtree(project.folder / ".snakemake")
    assert project.jobs_listed_by(exported) == set()

    tomorrow = time.time() + 86400  # results that come from a machine whose clock is wrong
    for path in project.results.rglob("*"):
        os.utime(path, (tomorrow, tomorrow))
    for name in ("model.py", "{w} $(date).safetensors"):
        change_one_byte(project.folder / name, position=-1)
        assert project.jobs_listed_by(exported) == {"Exporting small"}
        change_one_byte(project.folder / name, position=-1)


def test_deleted_database_is_rebuilt_from_the_journals(finished):
    trials = finished.journaled_trials()
    records = finished.results / "database" / "host" / "database_tuning_record.json"
    before = records.read_bytes()
    shutil.rmtree(records.parent)
    assert finished.jobs_run_by() == PLANNING | {"report", "verdict"}
    assert records.read_bytes() == before
    assert finished.journaled_trials() == trials


def test_deleted_journals_are_rebuilt_and_a_smaller_budget_adds_no_trial(finished):
    counts = finished.trial_counts()
    shutil.rmtree(finished.results / "tuning")
    assert "Planning the tuning" in finished.jobs_listed_by()
    finished.configure(tuning={"trials_per_task": 2})
    assert finished.jobs_run_by(*TUNE_ONLY) == PLANNING | {"verdict"}
    assert finished.trial_counts() == counts


@pytest.mark.filterwarnings("ignore:.*never checked")
def test_one_changed_byte_in_a_bundle_is_mended(finished):
    change_one_byte(next((finished.folder / finished.bundle("small")).glob("*.weights")))
    assert finished.jobs_run_by(finished.bundle("small")) == {"compile small"}
    verify_bundle(finished.folder / finished.bundle("small"))
    finished.assert_bundle_computes()
    assert finished.jobs_listed_by() == {
        "Checking and timing small on host",
        "Writing the report",
        "Checking that every model passed",
    }


def test_a_change_to_any_file_of_a_bundle_is_noticed(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    jobs, chance = [job_in(finished, "compile"), job_in(finished, "benchmark")], random.Random(0)
    files = sorted((finished.folder / finished.bundle("small")).glob("[!.]*"))
    assert {"checks.json", "manifest.json"} < {file.name for file in files}
    for file in files:
        for position in chance.sample(range(file.stat().st_size), 20):
            assert not any(job.why_stale() for job in jobs)
            change_one_byte(file, position)
            assert any(job.why_stale() for job in jobs), (file.name, position)
            change_one_byte(file, position)


def test_a_new_models_bundle_takes_only_its_own_stages_and_new_tasks(finished):
    before = finished.trial_counts()
    more = [finished.model("Larger"), finished.model("Hangs")]
    finished.configure(models=finished.config["models"] + more)
    expected = front_stages("larger") | PLANNING | {"tune", "compile larger"}
    assert finished.jobs_run_by(finished.bundle("larger")) == expected
    added = dict(finished.trial_counts().items() - before.items())
    assert list(added.values()) == [3]
    assert not added.keys() & before.keys()

    finished.configure(models=finished.config["models"][:2])
    bundles = finished.bundle("small"), finished.bundle("larger")
    assert finished.jobs_run_by(*bundles) == PLANNING


def test_a_forced_rule_reruns_with_what_follows_it(finished):
    assert finished.jobs_listed_by("--forcerun", "compile") == {
        "Compiling small for host",
        "Checking and timing small on host",
        "Writing the report",
        "Checking that every model passed",
    }


def test_journals_that_are_lost_before_their_merge_are_tuned_again(finished):
    for name in ("tuning", "database"):
        shutil.rmtree(finished.results / name)
    (finished.results / "outcomes" / "merge.json").unlink()
    assert any(job.startswith("Tuning batch") for job in finished.jobs_listed_by())
