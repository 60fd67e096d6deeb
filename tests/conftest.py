import os
import textwrap

import pytest

from tunemill.config.model import ModelSpec
from tunemill.config.target import RpcConfig, TargetConfig
from tunemill.support.machine_lock import use_lock_folder

LOOPBACK = "127.0.0.1"
PREAMBLE = "import dataclasses\nimport torch\nfrom torch import nn\n"


@pytest.fixture(scope="session", autouse=True)
def private_machine_lock(tmp_path_factory):
    """Tests assert nothing about speed, so they need not wait for each other or for real runs."""
    use_lock_folder(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session")
def host_target():
    from tunemill.targets.resolve import resolve_target

    return resolve_target(TargetConfig())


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


def pytest_collection_modifyitems(items):
    """The workflow's files take longest, so they start first and no worker is left idle."""
    items.sort(key=lambda item: item.path.parent.name != "workflow")
