"""A model in int8 through the whole workflow."""

import shutil

import numpy as np
import pytest

from tunemill.extract.calibration import Calibration

CALIBRATING = "Calibrating small for host"


def save_data(project, seed):
    x = np.random.default_rng(seed).standard_normal((24 * 16, 64), "float32")
    np.savez(project.folder / "data.npz", x=x)


def test_a_new_precision_calibrates_without_exporting_or_importing(finished):
    (small,) = finished.config["models"]
    finished.configure(models=[small | {"precision": "int8"}])
    jobs = finished.jobs_listed_by()
    assert {CALIBRATING, "Extracting the tasks of small for host"} <= jobs
    assert not any(job.startswith(("Exporting", "Importing")) for job in jobs)


@pytest.mark.slow
def test_only_what_is_stale_reruns_and_new_numbers_cost_no_trials(project, new_project):
    def configure(**changes):
        settings = {"precision": "int8", "data": "data.npz", "weights": "small.safetensors"}
        project.configure(models=[project.model("Small", **settings | changes)])

    def calibration(of=project):
        return Calibration.read(of.results / "bundles/host/small/calibration.json")

    project.save_weights(project.folder / "small.safetensors", seed=1)
    save_data(project, seed=1)
    configure()
    project.snakemake()
    first, trials = calibration(), project.trial_counts()
    assert [each.type for each in first.layers.values()] == ["int8"] and first.is_real
    assert trials and project.tvm_rows()["small"]["status"] == "pass"
    assert project.jobs_run_by() == set()

    save_data(project, seed=2)
    ran = project.jobs_run_by()
    assert {"examples small", "calibrate small", "compile small", "benchmark small"} <= ran
    assert ran.isdisjoint({"export small", "import small", "tune"})
    assert calibration().scales != first.scales

    project.save_weights(project.folder / "small.safetensors", seed=2)
    assert "tune" not in project.jobs_run_by()
    configure(quality={"keep": 0.98})
    ran = project.jobs_run_by()
    assert "calibrate small" in ran and ran.isdisjoint({"examples small", "import small", "tune"})
    assert project.trial_counts() == trials

    elsewhere = new_project()
    for name in ("data.npz", "small.safetensors"):
        shutil.copy(project.folder / name, elsewhere.folder)
    shutil.copytree(project.results / "database", elsewhere.results / "database")
    elsewhere.configure(**project.config | {"mode": "eval"})
    elsewhere.snakemake()
    assert calibration(elsewhere) == calibration()
    tuned = [row for row in elsewhere.table("kernels") if row["precision"] == "int8"]
    assert tuned and all(row["tuned"] for row in tuned)

    configure(precision="float32")
    ran = project.jobs_run_by()
    assert "extract small" in ran and "calibrate small" not in ran
    assert not (project.results / "bundles/host/small/calibration.json").exists()


@pytest.mark.slow
def test_bad_data_is_the_models_row(project):
    np.savez(project.folder / "data.npz", x=np.ones((48, 63), "float32"))
    project.configure(models=[project.model("Small", precision="int8", data="data.npz")])
    project.snakemake(passes=False)
    assert project.tvm_rows()["small"]["status"] == "fail_load"
