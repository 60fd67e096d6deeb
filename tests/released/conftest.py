"""Every test that takes `release` runs on each archive in `data/`, which `store.py` made."""

import json
import runpy
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tunemill.database.journal import Journal
from tunemill.kernels.tasks import TaskList
from tunemill.paths import Layout
from tunemill.targets.instructions import why_not_here
from tunemill.targets.target import Target

DATA = Path(__file__).parent / "data"
RELEASES = sorted(path.stem for path in DATA.glob("*.json"))


@dataclass
class Release:
    """A project folder, with a results folder for each `tuning.space`."""

    name: str
    folder: Path
    target_name = "haswell"

    @classmethod
    def unpack(cls, name, folder):
        with tarfile.open(DATA / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        return cls(name, folder / "project")

    @property
    def names(self):
        return json.loads((DATA / f"{self.name}.json").read_text())

    @property
    def target(self):
        return Target.read(self.layout().target(self.target_name))

    @property
    def obstacle(self):
        """Why this processor cannot run the stored code, if it cannot."""
        return why_not_here(self.target)

    def layout(self, space="auto"):
        return Layout(self.folder / space)

    def task_lists(self, space="auto"):
        paths = sorted((self.folder / space / "tasks" / self.target_name).glob("*.json"))
        return {path.stem: TaskList.read(path) for path in paths}

    def histories(self, space="auto"):
        paths = self.layout(space).tuning(self.target_name).rglob("*.jsonl")
        return {path.stem: Journal.existing(path).history for path in paths}

    def module(self, model):
        return runpy.run_path(str(self.folder / "models.py"))[model.title()]()

    def check_answers(self, bundle, model):
        import torch

        import tunemill
        from tunemill.errors import TunemillError

        if self.obstacle:
            with pytest.raises(TunemillError, match="compile it for this machine"):
                tunemill.load(bundle)
            return
        loaded = tunemill.load(bundle)
        for inputs, outputs in torch.load(self.folder / "examples.pt")[model]:
            torch.testing.assert_close(loaded(*inputs), outputs, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """For tests that only read."""
    return Release.unpack(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def copy(release, tmp_path):
    return Release.unpack(release.name, tmp_path)
