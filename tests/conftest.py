import os

import pytest

from tunemill.config.target import RpcConfig, TargetConfig
from tunemill.support.machine_lock import use_lock_folder

LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="session", autouse=True)
def private_machine_lock(tmp_path_factory):
    """Tests assert nothing about speed, so they need not wait for each other or for real runs."""
    use_lock_folder(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session")
def host_target():
    from tunemill.targets.resolve import resolve_target

    return resolve_target(TargetConfig())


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
