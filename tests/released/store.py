"""Store what a release writes, for the tests in this folder to open from then on.

    python tests/released/store.py CHECKOUT NAME

runs the tunemill in CHECKOUT on `models.py`, and writes `data/NAME.tar.xz`: a project folder with
its configs, whole results folders, and inputs with PyTorch's outputs. `data/NAME.json`
gets the names that the release made public.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import torch
import yaml

HERE = Path(__file__).absolute().parent

# Results name the project, tunemill's code and Python's. All are reached through this folder, so
# that the archive holds no path of the machine that made it.
WORK = Path("/tmp/tunemill-release")
PROJECT = WORK / "project"

SHARED = {
    "machine": "release",
    "lock_dir": ".",
    "targets": [{"name": "haswell", "target": "llvm -mcpu=haswell", "threads": 2}],
    "benchmark": {"against": ["eager"], "warmup": 1, "repeat": 6},
}
LENGTH = {"axes": {"x": 1}, "min": 2, "max": 6, "samples": [5]}


def model(name, **settings):
    return {"model": f"path:models.py,class:{name}", "name": name.lower(), **settings}


CONFIGS = {
    "auto": {
        "models": [model("Static"), model("Dynamic", dynamic={"length": LENGTH}), model("Partial")],
        "tuning": {"trials_per_task": 6},
    },
    "stock": {"models": [model("Stock")], "tuning": {"trials_per_task": 3, "space": "stock"}},
}


def run_release(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(WORK / "code/workflow")}
    command = [WORK / "env/bin/python", *arguments]
    return subprocess.run(command, cwd=PROJECT, env=environment, check=True, **options).stdout


def run_workflow(space):
    config = SHARED | CONFIGS[space] | {"results": space}
    (PROJECT / f"{space}.yaml").write_text(yaml.safe_dump(config))
    run_release("-m", "tunemill", "run", "--configfile", f"{space}.yaml", "--cores", "2")


@torch.no_grad()
def save_examples():
    classes, random = runpy.run_path(str(PROJECT / "models.py")), torch.Generator().manual_seed(2)
    examples = {}
    for name in ("Static", "Dynamic", "Partial", "Stock"):
        module = classes[name]()
        sizes = [(2,), (5,), (6,)] if name == "Dynamic" else [()]
        inputs = [module.inputs(random, *size) for size in sizes]
        examples[name.lower()] = [(each, module(*each)) for each in inputs]
    torch.save(examples, PROJECT / "examples.pt")


def without_owner(member):
    is_scratch = Path(member.name).name.startswith((".", "__pycache__", "tunemill-"))
    return None if is_scratch else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(checkout, name):
    PROJECT.mkdir(parents=True)
    (WORK / "env").symlink_to(sys.prefix)
    (WORK / "code").symlink_to(Path(checkout).resolve())
    shutil.copy(HERE / "models.py", PROJECT)
    for space in CONFIGS:
        run_workflow(space)
    save_examples()
    (HERE / "data").mkdir(exist_ok=True)
    names = run_release(HERE / "interface.py", PROJECT, stdout=subprocess.PIPE)
    (HERE / "data" / f"{name}.json").write_bytes(names)
    with tarfile.open(HERE / "data" / f"{name}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(PROJECT, "project", filter=without_owner)
    print(f"stored {name}; look through {PROJECT}, then delete {WORK}")


if __name__ == "__main__":
    main(*sys.argv[1:])
