"""Peers below float32, made by their makers' tools and held to the model's quality."""

import json
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from tunemill.benchmark import environment, stage
from tunemill.benchmark.group import RunnerGroup
from tunemill.benchmark.measurement import MEASUREMENT_FILE, Measurement
from tunemill.benchmark.precision import has_instruction
from tunemill.benchmark.process import InProcess
from tunemill.benchmark.runners import onnx_runtime, open_vino
from tunemill.benchmark.runners.base import RunnerSpec
from tunemill.benchmark.serving.measure import ServingBenchmark
from tunemill.benchmark.session import RunnerSession
from tunemill.cli import app
from tunemill.compile.stage import extract_and_compile
from tunemill.config.benchmark import BenchmarkConfig
from tunemill.config.quality import QualityConfig
from tunemill.examples.stage import make_examples
from tunemill.extract.calibration import Calibration, LayerChoice
from tunemill.extract.stage import fused_graph
from tunemill.importer.segments import tvm_segments
from tunemill.targets.instructions import host_features

pytestmark = pytest.mark.usefixtures("threads_restored")

BFLOAT16 = "bfloat16" if has_instruction(host_features(), "bfloat16") else "float32"
HAS_INT8 = has_instruction(host_features(), "int8")


@pytest.fixture(scope="module")
def spec(built, tmp_path_factory):
    """Its runners share one export to ONNX."""
    examples = tmp_path_factory.mktemp("examples")
    make_examples(built.export, None, QualityConfig(), examples)
    return RunnerSpec(
        runner="eager",
        export=built.export,
        bundle=None,
        target=built.target,
        scratch=tmp_path_factory.mktemp("scratch"),
        precision="int8",
        examples_folder=examples,
        quality=QualityConfig(),
    )


def prepared(spec, runner, **changes):
    session = RunnerSession(spec.changed(runner=runner, **changes))
    first = session.prepare("auto", spec.scratch)
    assert first.status == "pass", first.reason
    return session.warm_up(1)[0]


@pytest.mark.parametrize(
    ("runner", "asked", "used"),
    [
        ("onnxruntime", "int8", "int8"),
        ("openvino", "int8", "int8"),
        ("eager", "int8", BFLOAT16),
        ("eager:float32", "int8", "float32"),
        pytest.param("onnxruntime", "bfloat16", "float32", marks=pytest.mark.slow),
        pytest.param("openvino", "bfloat16", BFLOAT16, marks=pytest.mark.slow),
        pytest.param("inductor", "bfloat16", BFLOAT16, marks=pytest.mark.slow),
    ],
)
def test_a_peer_runs_at_the_nearest_type_that_it_offers(spec, runner, asked, used):
    row = prepared(spec, runner, precision=asked)
    assert row.precision == used
    # Without the instruction, OpenVINO's int8 sums saturate, which can cost its first setting.
    may_saturate = (runner, used) == ("openvino", "int8") and not HAS_INT8
    assert row.rejected == () or may_saturate
    assert 0.99 <= row.quality <= 1
    assert row.relative_error < 1e-5 if used == "float32" else 1e-4 < row.relative_error < 0.1
    assert row.size_mb > 0
    assert (row.load_ms is None, row.memory_mb is None) == (
        (runner not in ("onnxruntime", "openvino"),) * 2
    )


@pytest.mark.parametrize(
    "runner",
    [
        "eager",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("onnxruntime", "openvino")),
    ],
)
def test_a_peer_that_misses_the_quality_moves_up_and_says_why(spec, runner):
    row = prepared(spec, runner, quality=QualityConfig(keep=1))
    assert (row.precision, row.quality) == ("float32", 1)
    assert row.rejected or (runner, BFLOAT16) == ("eager", "float32")
    assert all("on the calibration examples" in reason for reason in row.rejected)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["onnxruntime", "openvino", "eager", "inductor"])
def test_a_peer_serves_at_the_type_that_was_timed(spec, runner):
    group = RunnerGroup(BenchmarkConfig(warmup=1, repeat=2, serving_seconds=0.05))
    group.workers[runner] = InProcess(RunnerSession(spec.changed(runner=runner)))
    group.check(spec.scratch)
    group.time()
    serving = ServingBenchmark(group, spec)
    serving.deploy()
    serving.measure()
    assert (group.notes, group.results[runner].serving.callers) == ([], 2)


@pytest.mark.slow
def test_inductor_tries_its_options_beside_the_plain_build(spec, capsys):
    prepared(spec, "inductor:float32", inductor_options=("max_autotune", "cpp_wrapper"))
    log = capsys.readouterr().out
    assert "freezing: pass" in log and "freezing, max_autotune, cpp_wrapper: pass" in log


def test_weights_lose_a_bit_only_where_sums_could_overflow(monkeypatch):
    onnx_runtime.import_onnxruntime()
    from tunemill.benchmark.runners import onnx_quantization

    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    for features, is_reduced in (({"avx2"}, True), ({"avx2", "avxvnni"}, False)):
        monkeypatch.setattr(onnx_quantization, "host_features", features.copy)
        assert onnx_quantization._weight_options()["reduce_range"] == is_reduced


def test_nncf_loads_without_its_telemetry():
    open_vino.import_nncf()
    assert not hasattr(sys.modules["nncf.telemetry.wrapper"], "Telemetry")


def test_a_missing_instruction_is_noted(built):
    def notes(precision, *features):
        cpu = built.target.cpu.model_copy(update={"features": features})
        target = built.target.model_copy(update={"cpu": cpu})
        return environment.missing_instructions(target, precision)

    assert notes("int8", "avx2", "avxvnni") == notes("float32", "avx2") == []
    assert "no dot-product instruction for bfloat16" in notes("bfloat16", "avxvnni")[0]


@pytest.fixture(scope="module")
def narrow_bundle(built, tmp_path_factory):
    """Each layer has its lowest type that needs no scales."""
    [segment] = tvm_segments(built.imported)
    with pytest.MonkeyPatch.context() as patch:
        # Without the instruction, only weights are narrowed, and these would be too few for it.
        patch.setattr("tunemill.extract.layers._FEW_WEIGHTS", 0)
        layers = {
            layer.name: LayerChoice(
                type=layer.options("bfloat16")[0].type,
                reason="as asked",
                multiplications=layer.multiplications,
            )
            for layer in fused_graph(segment, built.target).layers
        }
        bundle, calibration = tmp_path_factory.mktemp("narrow"), Calibration(layers=layers)
        extract_and_compile(
            built.imported, built.target, None, "auto", bundle, calibration=calibration
        )
    return bundle


@pytest.fixture
def measure_narrow(built, spec, narrow_bundle, tmp_path):
    def run(keep=0.99, rpc=None):
        settings = BenchmarkConfig(against=["tvm_untuned"], warmup=1, repeat=2, serving_seconds=0)
        stage.benchmark(
            *(built.export, narrow_bundle, narrow_bundle, built.target, settings, rpc, tmp_path),
            precision="bfloat16",
            examples=spec.examples_folder,
            quality=QualityConfig(keep=keep),
        )
        return Measurement.read(tmp_path / MEASUREMENT_FILE)

    return run


@pytest.mark.usefixtures("runner_processes")
def test_a_bundle_below_float32_is_judged_by_its_quality(measure_narrow, narrow_bundle):
    measurement = measure_narrow()
    tuned, _, untuned = measurement.rows
    on_disk = sum(file.stat().st_size for file in narrow_bundle.rglob("*") if file.is_file())
    for row in (tuned, untuned):
        assert (row.status, row.precision, row.size_mb) == ("pass", "bfloat16", on_disk / 1e6)
        assert 0.99 < row.quality < 1 and row.relative_error > 1e-4 and row.load_ms > 0
    assert (measurement.items, measurement.has_real_data) == (1, False)
    assert {layer.reason for layer in measurement.layers.values()} == {"as asked"}
    used = {kernel.precision for kernel in measurement.kernels} - {"float32"}
    assert measurement.reduced_peaks.keys() == used


@pytest.mark.slow
def test_a_bundle_behind_rpc_is_held_to_the_quality(measure_narrow, board):
    tuned, *_ = measure_narrow(rpc=board.config).rows
    assert (tuned.status, tuned.precision, tuned.memory_mb) == ("pass", "bfloat16", None)
    tuned, _, untuned = measure_narrow(keep=1, rpc=board.config).rows
    assert (tuned.status, untuned.status) == ("fail_accuracy", "fail_accuracy")


def test_memory_counts_what_loading_adds_and_not_what_was_freed():
    from tunemill.benchmark.runners.base import SavedEngine

    class Table(SavedEngine):
        def _load(self):
            np.ones(100_000_000, np.uint8)
            return np.ones(40_000_000, np.uint8)

        def bind(self, inputs):
            return self.model.max

    assert 35e6 < Table([]).memory_bytes(()) < 50e6


def test_doctor_looks_for_inductors_compiler(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text("models: [torchvision:resnet18]\nbenchmark: {against: ['inductor:float32']}")
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = CliRunner().invoke(app, ["doctor", "--configfile", str(config), "--json"])
    rows = {row["check"]: row for row in json.loads(result.stdout)}
    assert result.exit_code == 1
    assert "needs no-such-compiler" in rows["compiler for inductor"]["detail"]
