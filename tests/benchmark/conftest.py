from types import SimpleNamespace

import pytest

from tunemill.benchmark import stage
from tunemill.benchmark.measurement import MEASUREMENT_FILE, Measurement
from tunemill.benchmark.process import InProcess
from tunemill.benchmark.session import RunnerSession
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.model import ModelSpec
from tunemill.config.target import TargetConfig
from tunemill.support.machine import thread_environment

# Files beside the model steer it, so that one export serves the tests of a misbehaving peer too.
MODEL = """
import os
import time
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 16)
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.head = nn.Linear(16, 16)
        self.order = (HERE / "order").read_text() if (HERE / "order").exists() else None

    def forward(self, image, ids):
        if self.order == "crash":
            os.abort()
        if self.order == "hang":
            time.sleep(600)
        if self.order == "count":
            with (HERE / "calls").open("a") as file:
                file.write(".")
        text = self.head(self.words(ids))[:, None]
        attended = nn.functional.scaled_dot_product_attention(text, text, text)
        return {"map": self.conv(image).relu(), "text": attended}

    def get_example_inputs(self):
        return torch.randn(1, 3, 8, 8), torch.randint(11, (1, 5))
"""


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A tiny model, taken through the stages before the benchmark."""
    from tunemill.compile.stage import extract_and_compile
    from tunemill.export.stage import export
    from tunemill.importer.stage import import_model
    from tunemill.models.entries import expand
    from tunemill.targets.resolve import resolve_target

    # One thread, since a second one would spin against the tests that run beside these.
    target = resolve_target(TargetConfig(threads=1))
    root = tmp_path_factory.mktemp("built")
    folders = {name: root / name for name in ("export", "imported", "bundle")}
    for folder in folders.values():
        folder.mkdir()
    model = SimpleNamespace(root=root, target=target, **folders)
    (root / "net.py").write_text(MODEL)
    [entry] = expand([ModelSpec.model_validate("path:net.py,class:Net")], base=root)
    export(entry, model.export)
    import_model(model.export, model.imported)
    extract_and_compile(model.imported, target, None, "auto", model.bundle)
    return model


@pytest.fixture
def threads_restored(monkeypatch):
    """Runners in this process set it to one thread."""
    import torch

    for name in thread_environment(1):
        monkeypatch.setenv(name, "1")
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=["shared", pytest.param("separate", marks=pytest.mark.slow)])
def runner_processes(request, monkeypatch, threads_restored):
    """For a test of what runners do, and not of their processes: each would import torch anew."""
    if request.param == "shared":
        monkeypatch.setattr(stage, "RunnerProcess", lambda spec: InProcess(RunnerSession(spec)))


@pytest.fixture
def measure(built, tmp_path):
    """Runs the benchmark stage, into `tmp_path / "out"`."""

    def run(bundle=built.bundle, untuned=None, target=built.target, rpc=None, **settings):
        quick = {"against": ["eager"], "warmup": 1, "repeat": 6, "serving_seconds": 0}
        config = BenchmarkConfig(**quick | settings)
        stage.benchmark(built.export, bundle, untuned, target, config, rpc, tmp_path / "out")
        measurement = Measurement.read(tmp_path / "out" / MEASUREMENT_FILE)
        return measurement, {row.runner: row for row in measurement.rows}

    return run
