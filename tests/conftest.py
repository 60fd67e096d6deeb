import gc
import os
import textwrap

import pytest

from tunemill.config.model import ModelSpec
from tunemill.config.target import RpcConfig, TargetConfig
from tunemill.support.machine_lock import use_lock_folder
from tunemill.support.quick_import import collect_garbage_less_often

LOOPBACK = "127.0.0.1"
PREAMBLE = "import dataclasses\nimport torch\nfrom torch import nn\n"


SLOWEST_FIRST = [
    "workflow",
    "api",
    "benchmark",
    "tune",
    "kernels",
    "importer",
    "serving",
    "released",
    "dynamic",
]


def pytest_configure():
    """Test processes share the cores, so idle threads must sleep. Child processes inherit this."""
    os.environ["OMP_WAIT_POLICY"] = "passive"
    os.environ["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
    collect_garbage_less_often()


def pytest_collection_finish():
    """Keeps the million objects of the imported libraries out of later garbage collections."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Long files start first, so that no worker is left alone with one at the end."""
    places = {folder: place for place, folder in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def private_machine_lock(tmp_path_factory):
    """Tests assert nothing about speed, so they need not wait for each other or for real runs."""
    use_lock_folder(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session")
def host_target():
    from tunemill.targets.resolve import resolve_target

    return resolve_target(TargetConfig())


@pytest.fixture(scope="session")
def lowest_types():
    """Every layer in its lowest type, with made-up scales that span at least -5 to 5."""
    import numpy as np

    from tunemill.extract.calibration import Calibration, LayerChoice, Scales
    from tunemill.extract.stage import fused_graph
    from tunemill.importer.segments import tvm_segments

    def calibration(imported, target, precision):
        layers, scales, generator = {}, {}, np.random.default_rng(0)
        for segment in tvm_segments(imported):
            for layer in fused_graph(segment, target).layers:
                kind, reason = layer.options(precision)[0]
                layers[layer.name] = LayerChoice(type=kind, reason=reason, multiplications=0)
                if layer.input:
                    low, high = generator.uniform(5, 10, (2, layer.input.shape[0]))
                    scales[layer.tensor] = Scales.of(-low, high, np.zeros_like(low))
        return Calibration(layers=layers, scales=scales)

    return calibration


@pytest.fixture
def entries(tmp_path):
    """Expands items of `models:`, with relative paths in the test's folder."""
    from tunemill.models.entries import expand

    def expanded(*items, torchbench_dir=None):
        specs = [ModelSpec.model_validate(item) for item in items]
        return expand(specs, base=tmp_path, torchbench_dir=torchbench_dir)

    return expanded


@pytest.fixture
def export(entries, tmp_path_factory):
    """Runs the export stage on an item of `models:`."""
    from tunemill.export import stage
    from tunemill.export.exported import Exported

    def exported(model, torchbench_dir=None, **options):
        (entry,) = entries({"model": model, **options}, torchbench_dir=torchbench_dir)
        out = tmp_path_factory.mktemp("export")
        stage.export(entry, out)
        return Exported(out)

    return exported


@pytest.fixture
def export_code(export, tmp_path):
    """Exports the class `Net` of some source text."""

    def exported(code, **options):
        (tmp_path / "net.py").write_text(PREAMBLE + textwrap.dedent(code))
        return export("path:net.py,class:Net", **options)

    return exported


class Board:
    """A real tracker and server, on a device that has no torch."""

    def __init__(self):
        from tvm.rpc.tracker import Tracker

        self.tracker = Tracker(LOOPBACK, port=19190, port_end=19290, silent=True)
        self.config = RpcConfig(host=LOOPBACK, port=self.tracker.port, key="board")
        self.start()

    def start(self):
        from tvm.rpc import Server

        address = LOOPBACK, self.tracker.port
        self.server = Server(LOOPBACK, 19300, 19400, tracker_addr=address, key="board", silent=True)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    from tunemill.timing import rpc

    without_torch = tmp_path_factory.mktemp("device")
    (without_torch / "torch.py").write_text("raise ImportError")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(without_torch), prepend=os.pathsep)
        board = Board()
        rpc.connect(board.config, rpc.RESTART_SECONDS)
        yield board
        board.server.terminate()
        board.tracker.terminate()
