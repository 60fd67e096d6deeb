"""The serving figures, from real server processes."""

import dataclasses
import itertools
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tunemill.accuracy.cases import Case
from tunemill.benchmark.group import RunnerGroup
from tunemill.benchmark.process import InProcess
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.benchmark.serving import server
from tunemill.benchmark.serving.answers import is_as_right, relative_error
from tunemill.benchmark.serving.deployment import Concurrency, Deployment
from tunemill.benchmark.serving.measure import ServingBenchmark, default_callers
from tunemill.benchmark.session import RunnerSession
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.model import ModelSpec

LIBRARIES = ("libtorch_cpu", "onnxruntime_pybind11", "libopenvino", "libtvm", "pydantic_core")
ONLY_LOADING = """
import sys, tunemill
model = tunemill.load(sys.argv[1])
print(open("/proc/self/maps").read())
"""


def libraries_in(maps):
    return {name for name in LIBRARIES if name in maps}


@pytest.fixture
def mapped(monkeypatch):
    """By runner, which of the large libraries its server had when its memory was read."""
    found, figures = {}, ServingBenchmark._figures

    def spy(self, runner, *arguments):
        maps = Path(f"/proc/{self._servers[runner].process.pid}/maps")
        found[runner] = libraries_in(maps.read_text())
        return figures(self, runner, *arguments)

    monkeypatch.setattr(ServingBenchmark, "_figures", spy)
    return found


@pytest.mark.usefixtures("runner_processes")
def test_each_runner_serves_from_a_process_with_only_its_own_runtime(measure, mapped, built):
    measurement, rows = measure(against=["onnxruntime", "openvino"], serving_seconds=0.1, callers=3)

    assert measurement.notes == ()
    for row in rows.values():
        assert row.serving.callers == 3 <= row.serving.calls
        assert min(row.serving.calls_per_second, row.serving.p99_ms, row.serving.start_ms) > 0
    command = [sys.executable, "-W", "ignore", "-c", ONLY_LOADING, built.bundle]
    assert mapped == {
        "tvm": libraries_in(subprocess.check_output(command, text=True)),
        "eager": {"libtorch_cpu"},
        "onnxruntime": {"onnxruntime_pybind11"},
        "openvino": {"libopenvino"},
    }
    # This process has all of those libraries, and the servers are forked from it.
    assert 10 < rows["onnxruntime"].serving.process_mb < rows["eager"].serving.process_mb / 2


@pytest.mark.slow
def test_torchscript_and_inductor_serve(measure):
    measurement, rows = measure(against=["torchscript", "inductor"], serving_seconds=0.1)
    assert measurement.notes == ()
    assert all(row.serving for row in rows.values())


def served(runner, export, target, scratch):
    spec = RunnerSpec(runner=runner, export=export, bundle=None, target=target, scratch=scratch)
    group = RunnerGroup(BenchmarkConfig(warmup=1, repeat=2, serving_seconds=0.05))
    group.workers[runner] = InProcess(RunnerSession(spec))
    group.check(scratch)
    group.time()
    serving = ServingBenchmark(group, spec)
    serving.deploy()
    serving.measure()
    return group.results[runner], group.notes


SHARED_BUFFER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.kept = {}

    def forward(self, x):
        if torch.compiler.is_compiling():
            return self.layer(x)
        self.kept["x"] = x
        time.sleep(0.05)
        return self.layer(self.kept["x"])
"""
CUSTOM_OPERATOR = """
@torch.library.custom_op("serving_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(torch.empty_like)

class Net(nn.Module):
    def forward(self, x):
        return twice(x)
"""
INPUTS = """
    def get_example_inputs(self):
        return (torch.randn(2, 4),)
"""


def exported(folder, reference):
    from tunemill.export.stage import export
    from tunemill.models.entries import expand

    [entry] = expand([ModelSpec.model_validate(reference)], base=folder)
    (folder / "export").mkdir()
    export(entry, folder / "export")
    return folder / "export"


def exported_source(folder, source):
    (folder / "served.py").write_text(f"import time, torch\nfrom torch import nn\n{source}{INPUTS}")
    return exported(folder, "path:served.py,class:Net")


@pytest.mark.usefixtures("threads_restored")
def test_a_model_that_mixes_up_its_callers_gets_a_note_and_no_figures(built, tmp_path):
    row, [note] = served("eager", exported_source(tmp_path, SHARED_BUFFER), built.target, tmp_path)
    assert (row.status, row.serving) == ("pass", None)
    assert "eager has no serving figures" in note and "2 callers at once" in note


@pytest.mark.slow
@pytest.mark.usefixtures("threads_restored")
@pytest.mark.parametrize("kind", ["custom operator", "saved program"])
def test_a_model_that_is_more_than_its_classes_serves(built, tmp_path, kind):
    import torch

    if kind == "custom operator":
        export = exported_source(tmp_path, CUSTOM_OPERATOR)
    else:
        program = torch.export.export(torch.nn.Linear(4, 4).eval(), (torch.randn(2, 4),))
        torch.export.save(program, tmp_path / "net.pt2")
        export = exported(tmp_path, "net.pt2")
    row, notes = served("eager", export, built.target, tmp_path)
    assert (notes, row.serving.callers) == ([], 2)


def started_server(monkeypatch, call, callers):
    runtime = SimpleNamespace(load=lambda concurrency: lambda inputs: call)
    monkeypatch.setitem(sys.modules, f"{server.__package__}.runtimes.mine", runtime)
    started = server.Server(Deployment("mine"), Concurrency(callers, callers))
    started.start(pickle.dumps([]))
    return started


def test_callers_call_at_once_and_the_rate_agrees_with_their_times(monkeypatch):
    inside, most = set(), []

    def call():
        inside.add(threading.get_ident())
        time.sleep(0.02)
        most.append(len(inside))
        inside.remove(threading.get_ident())

    block = started_server(monkeypatch, call, callers=3).block(0.5)
    assert max(most) == 3
    assert block.calls_per_second == pytest.approx(3000 / np.mean(block.times_ms), rel=0.3)


def test_a_caller_that_fails_ends_the_block(monkeypatch):
    count = itertools.count()
    with pytest.raises(ZeroDivisionError):
        started_server(monkeypatch, lambda: 1 / (next(count) - 5), callers=2).block(0.05)


def test_default_callers_share_the_threads_evenly():
    expected = {1: 2, 2: 2, 6: 6, 8: 8, 11: 11, 12: 6, 64: 8}
    assert {threads: default_callers(threads) for threads in expected} == expected


def test_masks_hide_no_error_and_nan_is_wrong():
    right = np.array([3, 4, -3e38, -np.inf], np.float32)
    case = Case((), (right,))
    assert relative_error([right + np.float32([0, 1, 0, 0])], case) == pytest.approx(0.2)
    lost = relative_error([np.full_like(right, np.nan)], case)
    assert not is_as_right([0, lost], [0.1, 0.1])
    assert relative_error([right], dataclasses.replace(case, outputs=(right[:2],))) == np.inf
