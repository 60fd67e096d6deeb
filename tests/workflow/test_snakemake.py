"""What Snakemake's own features make of the workflow."""

import csv
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tunemill.outcome import Outcome
from tunemill.paths import SNAKEFILE

MANUAL = Path(__file__).parents[2] / "docs" / "workflow.md"


def run_as_module(project, *arguments, old="", new="", passes=True):
    """The manual's example, with this project's config in place of its own."""
    (example,) = re.findall(r"```snakemake\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    example = re.sub(r"(?m)^SETTINGS = .*$", lambda _: f"SETTINGS = {project.config!r}", example)
    example = example.replace("tuned/bundles/host/resnet18", project.bundle("small"))
    (project.folder / "Snakefile").write_text(example.replace(old, new))
    (project.folder / "config.yaml").write_text("models: ['path:model.py,class:Raises']")
    command = [sys.executable, "-m", "snakemake", "--cores", "2", *arguments]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert (done.returncode == 0) == passes, done.stderr
    return done.stdout + done.stderr


def test_the_summary_lists_every_file_that_a_job_wrote_but_the_trials(finished):
    table = finished.snakemake("--detailed-summary", "--quiet")
    rows = list(csv.DictReader(table[table.index("output_file") :].splitlines(), delimiter="\t"))
    assert {row["plan"] for row in rows} == {"no update"}
    declared = {finished.folder / row["output_file"] for row in rows}
    assert finished.results / "database" / "host" / "merged.json" in declared
    written = {
        finished.results / name
        for file in (finished.results / "outcomes").rglob("*.json")
        for name in Outcome.read(file).files
    }
    undeclared = {path for path in written if not declared & {path, *path.parents}}
    kinds = {path.relative_to(finished.results).parts[0] for path in undeclared}
    assert kinds == {"tuning", "database", "outcomes"}
    export = next(row for row in rows if row["rule"] == "export")
    assert "model.py" in export["input-file(s)"] and "small.safetensors" in export["input-file(s)"]


def test_each_job_leaves_its_use_of_time_and_memory(first_run):
    outcomes = {path.with_suffix("") for path in first_run.job_dates()}
    usage = first_run.results / "usage"
    measured = (path.relative_to(usage).with_suffix("") for path in usage.rglob("*.tsv"))
    assert {first_run.results / "outcomes" / path for path in measured} == outcomes


def test_snakemakes_report_holds_ours(finished):
    finished.snakemake("--report", "report.zip")
    with zipfile.ZipFile(finished.folder / "report.zip") as archive:
        held = {Path(name).name: archive.read(name) for name in archive.namelist()}
    for name in ("index.html", "summary.md", "results.csv"):
        assert held[name] == (finished.results / "report" / name).read_bytes()


def test_deleting_all_outputs_loses_no_trial(finished):
    database = finished.results / "database" / "host"
    kept = {file: file.read_bytes() for file in database.glob("*") if file.name != "merged.json"}
    trials = finished.journaled_trials()
    finished.snakemake("--delete-all-output")
    assert not (finished.folder / finished.bundle("small")).exists()
    assert {file: file.read_bytes() for file in database.glob("*")} == kept
    assert finished.journaled_trials() == trials


def test_a_bundle_that_the_config_lacks_gets_one_line(project):
    output = project.snakemake(project.bundle("smal"), passes=False)
    assert "tunemill: the config has no model named 'smal'; did you mean 'small'" in output


@pytest.mark.parametrize("start", ["finished", pytest.param("project", marks=pytest.mark.slow)])
def test_another_workflow_gets_a_bundle_from_ours_as_a_module(start, request):
    project = request.getfixturevalue(start)
    shutil.rmtree(project.results / "bundles", ignore_errors=True)
    run_as_module(project)
    assert "manifest.json" in subprocess.getoutput(f"tar tf '{project.folder}/model.tar'")
    assert not (project.results / "models" / "raises").exists()
    assert (project.results / "run.json").exists()


def test_a_module_leaves_the_other_workflows_own_jobs_alone(project):
    rule = 'rule own:\n    output: "own.txt"\n    run: open(output[0], "w").close()\n\n\n'
    run_as_module(project, "own.txt", old="module tunemill", new=f"{rule}module tunemill")
    assert (project.folder / "own.txt").exists() and not project.results.exists()


def test_weights_that_another_workflow_makes_again_are_exported_again(finished):
    weights = finished.config["models"][0]["weights"]
    rule = f'rule train:\n    output: "{weights}"\n    shell: "false"\n\n\n'
    forced = "--dry-run", "--forcerun", "train"
    output = run_as_module(finished, *forced, old="module tunemill", new=f"{rule}module tunemill")
    assert "Exporting small" in output


def test_a_module_refuses_a_prefix_that_its_jobs_would_not_follow(project):
    with_prefix = {"old": "    config:\n", "new": '    prefix: "elsewhere"\n    config:\n'}
    assert "set `results` instead" in run_as_module(project, **with_prefix, passes=False)


def test_the_checkouts_snakefile_leaves_another_workflows_default_target_alone(project):
    checkout = {"old": "str(SNAKEFILE)", "new": repr(str(SNAKEFILE.parents[1] / "Snakefile"))}
    output = run_as_module(project, "--dry-run", **checkout)
    assert "model.tar" in output and "Checking and timing" not in output
