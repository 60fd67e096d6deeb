import pytest

from tunemill import machine
from tunemill.config.target import TargetConfig


@pytest.fixture(scope="session", autouse=True)
def private_machine_lock(tmp_path_factory):
    """Tests assert nothing about speed, so they need not wait for each other or for real runs."""
    machine.use_lock_folder(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session")
def host_target():
    from tunemill.resolve import resolve_target

    return resolve_target(TargetConfig())
