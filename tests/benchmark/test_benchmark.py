"""The benchmark stage on a real bundle, with real peers."""

import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.numpy

from tunemill.benchmark import statistics
from tunemill.benchmark.process import RunnerProcess
from tunemill.benchmark.runners.base import RunnerSpec, require
from tunemill.bundle.kernels import KERNELS_FILE, KernelList
from tunemill.bundle.weights import save_weights
from tunemill.compile.stage import extract_and_compile
from tunemill.errors import ModelError
from tunemill.importer.segments import tvm_segments
from tunemill.runtime.weights import read_weights
from tunemill.support.processes import Worker


@pytest.fixture
def order(built):
    """Tells the PyTorch model how to misbehave."""
    yield (built.root / "order").write_text
    (built.root / "order").unlink()


def scaled_bundle(built, folder, factor):
    """The bundle of the same model with every weight multiplied."""
    imported = shutil.copytree(built.imported, folder.with_name(f"{folder.name}-imported"))
    for segment in tvm_segments(imported):
        weights = read_weights(imported, segment.name)
        save_weights(imported, segment.name, [(w * factor).astype(w.dtype) for w in weights])
    extract_and_compile(imported, built.target, None, "auto", folder)
    return folder


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def job_for(runner, built, scratch):
    return RunnerSpec(
        runner=runner,
        export=built.export,
        bundle=built.bundle,
        target=built.target,
        scratch=scratch,
    )


@pytest.mark.usefixtures("runner_processes")
def test_every_runner_is_checked_and_timed(measure, built, tmp_path):
    peers = ["onnxruntime", "openvino", "torchscript", "tvm_untuned"]
    measurement, rows = measure(untuned=built.bundle, against=peers, repeat=14, blocks=4)

    assert {name: row.status for name, row in rows.items()} == dict.fromkeys(
        ["tvm", "eager", *peers], "pass"
    )
    eager_ms = statistics.median(rows["eager"].blocks)
    for row in rows.values():
        assert [len(block) for block in row.blocks] == [4, 4, 3, 3]
        assert row.max_error < 1e-4  # bf16, OpenVINO's default on some processors, would not be
        assert row.speedup.value == pytest.approx(eager_ms / statistics.median(row.blocks))
        assert row.speedup.low <= row.speedup.value <= row.speedup.high
    compiled = KernelList.read(built.bundle / KERNELS_FILE).kernels
    assert [kernel.name for kernel in measurement.kernels] == [kernel.name for kernel in compiled]
    assert all(kernel.time_us > 0 for kernel in measurement.kernels)
    assert measurement.peak_gflops > 0
    assert measurement.tvm_share == 1
    assert {"processor", "torch", "apache-tvm", "openvino"} <= measurement.environment.keys()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["measurement.json"]


@pytest.mark.slow
def test_inductor(measure):
    _, rows = measure(against=["inductor"])
    assert (rows["inductor"].status, rows["inductor"].setting) == ("pass", "freezing")


@pytest.mark.usefixtures("runner_processes")
def test_wrong_answers_get_no_time_and_warmup_is_counted(measure, built, order, tmp_path):
    order("count")
    measurement, rows = measure(scaled_bundle(built, tmp_path / "wrong", 1.01), warmup=1000)

    assert (rows["tvm"].status, measurement.notes) == ("fail_accuracy", ())
    assert "aten." not in rows["tvm"].reason  # the weights are wrong, and no operator is
    assert (rows["tvm"].speedup, rows["tvm"].blocks, measurement.kernels) == (None, (), ())
    assert rows["eager"].blocks and rows["eager"].tvm_lead is None
    [saved] = (tmp_path / "out").glob("tvm-*.safetensors")
    assert {"actual.0", "expected.0"} <= safetensors.numpy.load_file(saved).keys()
    assert 1000 < len((built.root / "calls").read_text()) < 2000


def test_the_metric_decides_and_a_crashing_peer_costs_only_its_row(measure, built, order, tmp_path):
    order("crash")
    nearly = scaled_bundle(built, tmp_path / "nearly", 1.01)
    measurement, rows = measure(nearly, metric="cosine", against=["tvm_untuned"])

    assert (rows["eager"].status, "SIGABRT" in rows["eager"].reason) == ("fail_run", True)
    assert (rows["tvm"].status, rows["tvm"].speedup) == ("pass", None)
    assert len(rows["tvm"].blocks) == 6
    assert measurement.kernels and measurement.peak_gflops and measurement.notes == ()
    assert rows["tvm_untuned"].status == "fail_build"


def test_a_hanging_runner_times_out_and_is_ended(built, order, tmp_path):
    order("hang")
    before = set(psutil.Process().children())
    with pytest.raises(ModelError, match="runner_minutes") as caught:
        RunnerProcess(job_for("eager", built, tmp_path)).call(0.2, "prepare", "auto", tmp_path)
    assert caught.value.status == "timeout"
    assert set(psutil.Process().children()) <= before


def test_a_bundles_process_needs_no_torch_waits_frozen_and_dies_with_its_parent(built, tmp_path):
    def benchmark_job(connection):
        runner = RunnerProcess(job_for("tvm", built, tmp_path))
        connection.send(runner.call(300, "prepare", "auto", tmp_path))
        time.sleep(300)

    parent = Worker(benchmark_job)
    try:
        assert parent.receive().status == "pass"
        [runner] = psutil.Process(parent.process.pid).children()
        wait_for(lambda: runner.status() == psutil.STATUS_STOPPED)
        assert runner.environ()["OMP_NUM_THREADS"] == str(built.target.threads)
        assert "libtorch" not in Path(f"/proc/{runner.pid}/maps").read_text()
    finally:
        parent.stop()
    wait_for(lambda: not runner.is_running() or runner.status() == psutil.STATUS_ZOMBIE)


def test_a_target_that_cannot_run_here_is_skipped(measure, built):
    foreign = built.target.model_copy(update={"tvm": {"kind": "llvm", "mtriple": "riscv64-linux"}})
    _, rows = measure(target=foreign)
    assert {(row.status, "riscv64" in row.reason) for row in rows.values()} == {("skipped", True)}


def test_a_refused_schedule_reaches_the_measurement(measure, built, tmp_path):
    bundle = shutil.copytree(built.bundle, tmp_path / "bundle")
    first, *others = KernelList.read(bundle / KERNELS_FILE).kernels
    refused = first.model_copy(update={"fallback": "it has other knobs"})
    KernelList(kernels=(refused, *others)).write(bundle / KERNELS_FILE)
    # A foreign target starts no runner.
    foreign = built.target.model_copy(update={"tvm": {"kind": "llvm", "mtriple": "riscv64-linux"}})
    measurement, _ = measure(bundle, target=foreign)
    assert measurement.refused_schedules == (f"{first.name}: it has other knobs",)


def test_another_processor_and_thread_count_are_noted(built):
    from tunemill.benchmark.environment import differences_from_tuning

    assert differences_from_tuning(built.target) == []
    moved = built.target.model_copy(update={"processor": "Other 9000", "threads": 77})
    processor, threads = differences_from_tuning(moved)
    assert "tuned on Other 9000" in processor
    assert "timed with 77" in threads


@pytest.mark.usefixtures("runner_processes")
def test_more_threads_than_the_machine_has_are_noted_and_not_used(measure, built, monkeypatch):
    monkeypatch.setattr("tunemill.support.cgroups.cpu_quota", lambda: 1.0)
    measurement, rows = measure(target=built.target.model_copy(update={"threads": 64}))
    assert (measurement.threads, rows["tvm"].status, rows["eager"].status) == (1, "pass", "pass")
    assert any("has 64 threads" in note and "timed with 1" in note for note in measurement.notes)


def test_openmp_placement_pins_no_runner(built, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    monkeypatch.setenv("OMP_PLACES", "threads")
    runner = RunnerProcess(job_for("eager", built, tmp_path))
    try:
        assert runner.call(300, "prepare", "auto", tmp_path).status == "pass"
        assert os.sched_getaffinity(runner.process.pid) == os.sched_getaffinity(0)
        assert "OMP_PROC_BIND" not in psutil.Process(runner.process.pid).environ()
    finally:
        runner.stop()


def test_a_peer_that_is_not_installed_is_skipped():
    with pytest.raises(ModelError, match="pip install some-peer") as caught:
        require("some_peer", "some-peer")
    assert caught.value.status == "skipped"


def test_peers_load_without_their_telemetry():
    from tunemill.benchmark.runners.onnx_runtime import import_onnxruntime
    from tunemill.benchmark.runners.open_vino import import_openvino

    import_onnxruntime()
    import_openvino()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
