import ast
import functools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tunemill.accuracy.gate import compare
from tunemill.export.exported import Exported

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "envs" / "constraints.txt"
STAGE_PACKAGES = {
    "export": ["models", "export", "examples", "importer", "calibrate"],
    "tune": ["targets", "extract", "tune", "database", "compile"],
    "evaluate": ["models", "benchmark", "report"],
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def environment(name):
    return yaml.safe_load((ROOT / "envs" / f"{name}.yaml").read_text())["dependencies"][-1]["pip"]


def test_the_wheel_carries_a_workflow_that_runs_outside_the_checkout(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    def tunemill(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "tunemill", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=True,
        ).stdout

    tunemill("init")
    output = tunemill("run", "--profile=slurm", "--dry-run")
    assert "Checking and timing resnet18" in output
    assert str(ROOT / "workflow") not in output


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def libraries_of(packages):
    """What the packages import anywhere, and what our other modules then import as they load."""
    source = ROOT / "workflow"
    own = [file for each in packages for file in (source / "tunemill" / each).rglob("*.py")]
    files = [*own, source / "tunemill/__main__.py", source / "tunemill/cli/stages.py"]
    libraries = set()
    for file in files:  # grows as it is read
        tree = ast.parse(file.read_text())
        for module in imports(ast.walk(tree) if file in own else tree.body):
            libraries.add(module.partition(".")[0])
            path = source / module.replace(".", "/")
            found = (path.with_suffix(".py"), path / "__init__.py")
            files += [each for each in found if each.is_file() and each not in files]
    return libraries - sys.stdlib_module_names - {"tunemill"}


@pytest.fixture(scope="module")
def providers():
    return metadata.packages_distributions()


@pytest.mark.parametrize("name", STAGE_PACKAGES)
def test_each_environment_holds_what_its_stages_import(name, providers):
    pinned = [Requirement(pin).name for pin in environment(name)]
    needs = (Requirement(each) for pin in pinned for each in metadata.requires(pin) or ())
    brought = [each.name for each in needs if not each.marker or each.marker.evaluate()]
    installed = set(map(canonicalize_name, [*pinned, *brought]))
    libraries = libraries_of(STAGE_PACKAGES[name])
    assert {"tvm", "typer"} <= libraries
    missing = [
        each for each in libraries if installed.isdisjoint(map(canonicalize_name, providers[each]))
    ]
    assert not missing


@pytest.mark.parametrize("name", STAGE_PACKAGES)
def test_each_environment_pins_the_locked_versions(name):
    assert set(environment(name)) <= set(CONSTRAINTS.read_text().split())


def test_the_tuning_environment_holds_no_torch():
    assert not any(re.match("torch|timm|transformers", pin) for pin in environment("tune"))


def install_and_run(python, folder, *requirements):
    """Installs them one after another into a new environment. Returns its torch's version."""
    bin_folder = folder / "venv" / "bin"
    subprocess.run([python, "-m", "venv", bin_folder.parent], check=True)
    run = functools.partial(
        subprocess.run, cwd=folder, env=os.environ | {"PYTHONPATH": ""}, check=True
    )
    try:
        for requirement in requirements:
            run([bin_folder / "pip", "install", "--quiet", "--no-compile", requirement])
        run([bin_folder / "tunemill", "init"])
        run([bin_folder / "tunemill", "run", "--minutes=0.2"])
        (torch,) = bin_folder.parent.glob("lib/*/site-packages/torch-*.dist-info")
        return metadata.PathDistribution(torch).version
    finally:
        shutil.rmtree(bin_folder.parent)  # several GB, which pytest would keep


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_leaves_another_torch_in_place_and_runs(source, wheel, tmp_path):
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    assert install_and_run(sys.executable, tmp_path, "torch==2.13.0", requirement).startswith(
        "2.13."
    )
    assert (tmp_path / "results" / "bundles" / "host" / "MyModel" / "libmodel.so").exists()


@pytest.mark.slow
@pytest.mark.skipif("NEWEST_PYTHON" not in os.environ, reason="needs a Python in NEWEST_PYTHON")
def test_an_install_on_the_newest_python_runs(wheel, tmp_path):
    install_and_run(os.environ["NEWEST_PYTHON"], tmp_path, f"{wheel}[torchvision,onnxruntime]")
    assert "onnxruntime,pass" in (tmp_path / "results" / "report" / "results.csv").read_text()


def test_a_plain_install_brings_nothing_that_would_replace_a_users_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {each.name: each for each in map(Requirement, project["dependencies"])}
    assert not any(re.match("onnxruntime|xgboost|torchvision", name) for name in needed)
    assert all(map(needed["torch"].specifier.contains, ("2.13.0+cpu", metadata.version("torch"))))


SERVE = """
import importlib.util, sys, numpy, tunemill
assert importlib.util.find_spec("torch") is None
numpy.save("answer.npy", tunemill.load(sys.argv[1])(numpy.load("image.npy")))
"""


@pytest.mark.slow
def test_resnet18_is_served_from_the_manuals_environment_without_torch(project, tmp_path):
    project.configure(models=["torchvision:resnet18"], tuning={"trials": 0})
    project.snakemake()
    bin_folder = tmp_path / "venv" / "bin"
    venv.create(bin_folder.parent, with_pip=True)
    for line in re.findall(r"^\$ pip (.*)", (ROOT / "docs" / "bundles.md").read_text(), re.M):
        subprocess.run([bin_folder / "pip", "--quiet", *line.split()], cwd=ROOT, check=True)

    case = Exported(project.results / "models" / "resnet18" / "export").arrays()[1]
    np.save(tmp_path / "image.npy", case.inputs[0])
    bundle = project.results / project.tvm_rows()["resnet18"]["bundle"]
    subprocess.run([bin_folder / "python", "-I", "-c", SERVE, bundle], cwd=tmp_path, check=True)
    assert compare([np.load(tmp_path / "answer.npy")], case.outputs).passed
