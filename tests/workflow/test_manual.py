"""The manual's examples work as written, in order, in a new folder."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request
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
    ]
    for script in scripts:
        subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["../README.md", "python.md"])
def test_the_examples_from_python_work(page, tmp_path):
    subprocess.run(
        [sys.executable, "-c", "".join(blocks(page, "python"))], cwd=tmp_path, check=True
    )
    assert list(tmp_path.glob("results/bundles/host/*/libmodel.so"))


@pytest.mark.slow
def test_the_tutorial_works(tmp_path):
    for block in blocks("tutorial.md", "python") + blocks("tutorial.md", "yaml"):
        (tmp_path / block.split()[1]).write_text(block)
    folder = Path(sys.executable).parent
    for program, *arguments in commands("tutorial.md"):
        subprocess.run([folder / program, *arguments], cwd=tmp_path, check=True)
    serve, ask = (shlex.split(x)[1:] for x in blocks("tutorial.md", "console")[0].splitlines())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve[serve.index("--bind") + 1] = f"fd://{listener.fileno()}"
        command = [folder / serve[0], *serve[1:]]
        with subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                address = f"http://127.0.0.1:{listener.getsockname()[1]}"
                answer = urllib.request.urlopen(address, ask[2].encode(), timeout=60).read()
            finally:
                server.terminate()
    assert re.search(b"exception|error", answer, re.IGNORECASE)
