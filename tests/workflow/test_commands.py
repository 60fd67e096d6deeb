"""The installed commands, where they need no model to be built."""

import json
import subprocess
import sys

import pytest


def test_starting_the_command_or_reading_the_workflow_loads_nothing_heavy():
    script = """
import sys, tunemill.cli
assert not {"numpy", "pyarrow", "torch", "tvm"} & sys.modules.keys()
import tunemill.pipeline.launch
assert not {"numpy", "torch", "tvm"} & sys.modules.keys()  # or tuning could not size BLAS's pool
from tunemill.support.quick_import import import_tvm_without_torch
import_tvm_without_torch()
assert "tvm" in sys.modules and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_init_writes_a_config_that_doctor_accepts_and_never_overwrites_it(project):
    project.tunemill("init", "new", "--profiles")
    assert (project.folder / "new" / "profiles" / "slurm" / "config.yaml").exists()
    assert "exists already" in project.tunemill("init", "new", passes=False)
    rows = json.loads(project.tunemill("doctor", "--configfile=new/config.yaml", "--json"))
    assert {row["status"] for row in rows} == {"ok"}
    assert {"compiler for host", "cores", "config", "target host"} <= {row["check"] for row in rows}


def test_doctor_names_what_would_stop_a_run(project):
    far = "llvm -mtriple=riscv64-linux-gnu"
    project.configure(targets=[{"target": "llvm -mcpu=haswel"}, {"name": "far", "target": far}])
    rows = json.loads(project.tunemill("doctor", "--json", passes=False))
    problems = {row["check"]: row["detail"] for row in rows if row["status"] != "ok"}
    assert "did you mean 'haswell'" in problems["target host"]
    assert "set tuning.trials to 0" in problems["target far"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tuning": {"minuets": 1}}, "did you mean 'minutes'"),
        ({"tuning": {"strategy": "path:mine.py,class:Mine"}}, "there is no file"),
        ({"models": ["torchvision:resnet19"]}, "resnet18"),
    ],
)
def test_a_bad_config_stops_the_workflow_with_one_line_before_any_job(project, change, message):
    project.configure(**change)
    (line,) = (line for line in project.snakemake(passes=False).splitlines() if message in line)
    assert line.startswith("tunemill: ")
    assert not project.results.exists()


def test_a_users_config_inherits_none_of_the_default_models(project):
    (project.folder / "config.yaml").rename(project.folder / "mine.yaml")
    output = project.snakemake("--dry-run", "--configfile", "mine.yaml")
    assert "Exporting small" in output
    assert "resnet18" not in output


def test_later_config_files_lie_over_earlier_ones(project):
    (project.folder / "more.yaml").write_text("models: ['path:model.py,class:Larger']")
    output = project.tunemill("run", "--configfile", "config.yaml", "more.yaml", "-n", "--json")
    assert "Exporting Larger" in output and "my résults" in output
    assert output.endswith("[]\n")


def test_one_line_runs_one_model_without_a_config(project):
    (project.folder / "config.yaml").unlink()
    assert "tunemill init" in project.tunemill("run", passes=False)
    output = project.tunemill("run", "--model", "torchvision:resnet50", "--minutes", "2", "-n")
    assert "Exporting resnet50" in output


def test_five_hundred_models_are_planned(project):
    project.configure(models=[project.model("Small", name=f"m{n}") for n in range(500)])
    output = project.snakemake("--dry-run")
    assert output.count("Checking and timing m") == 500


def test_a_stage_by_hand_says_what_it_lacks(project):
    assert "did you mean 'small'" in project.tunemill("stage", "export", "smal", passes=False)
    assert "export/small.json is missing" in project.tunemill(
        "stage", "import", "small", passes=False
    )
