"""The manual's examples work as written, in order, in a new folder."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def test_the_commands_in_the_manual_work(project):
    (project.folder / "config.yaml").unlink()
    for program, *arguments in commands("workflow.md") + commands("clusters.md"):
        assert program == "tunemill"
        project.tunemill(*arguments)
    assert (project.folder / "results" / "targets" / "host.json").exists()


@pytest.mark.slow
def test_the_examples_that_read_results_work(project):
    project.configure(results="results", models=["torchvision:resnet18"], tuning={"trials": 4})
    project.snakemake()
    results = project.folder / "results"
    shutil.copytree(results / "report", project.folder / "old" / "results" / "report")
    shutil.copytree(results / "database", project.folder.parent / "theirs" / "database")
    only_tvms = shutil.ignore_patterns("manifest.json", "trials.jsonl")
    plain = project.folder.parent / "ms_work_dir"
    shutil.copytree(results / "database" / "host", plain, ignore=only_tvms)

    for page in ("database.md", "report.md", "profiling.md"):
        for program, *arguments in commands(page):
            assert program == "tunemill"
            project.tunemill(*arguments)
    scripts = [
        *blocks("bundles.md", "python")[:2],
        *blocks("database.md", "python"),
        blocks("importer.md", "python")[0],
        *blocks("../README.md", "python"),
    ]
    for script in scripts:
        subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True)
