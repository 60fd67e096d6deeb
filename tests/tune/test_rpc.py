import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunemill.config.target import RpcConfig
from tunemill.database.database import Database
from tunemill.database.journal import Journal
from tunemill.errors import TunemillError
from tunemill.timing import rpc

HOST = "127.0.0.1"


def test_tuning_outlasts_a_restart_of_the_server(results, product, board, monkeypatch):
    task, add_trial = product(), Journal.add_trial
    restart = threading.Thread(target=board.start)

    def add_trial_then_restart(journal, trial, record):
        add_trial(journal, trial, record)
        if len(journal.history.trials) == 2:
            board.server.terminate()
            restart.start()

    monkeypatch.setattr(Journal, "add_trial", add_trial_then_restart)
    results.tune({"net": [task]}, rpc=board.config, trials_per_task=4, number=2)
    restart.join()
    assert [trial.status for trial in results.trials(task)] == ["ok"] * 4
    assert Database(results.database).best(task, results.target) is not None


@pytest.mark.slow
def test_tuning_outlasts_the_end_of_a_session(results, product, board, monkeypatch):
    """The same recovery as after a restart, with the server ending the session itself."""
    task, add_trial = product(), Journal.add_trial

    def add_trial_then_wait(journal, trial, record):
        add_trial(journal, trial, record)
        if len(journal.history.trials) == 1:
            time.sleep(5)

    monkeypatch.setattr(Journal, "add_trial", add_trial_then_wait)
    brief = board.config.model_copy(update={"session_seconds": 5})
    results.tune({"net": [task]}, rpc=brief, trials_per_task=3)
    assert [trial.status for trial in results.trials(task)] == ["ok"] * 3


def test_a_busy_device_is_waited_for(board):
    session = rpc.connect(board.config)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(rpc.connect, board.config, 0)
        with pytest.raises(TimeoutError):
            second.result(timeout=0.5)
        del session
        assert second.result().cpu().exist


def test_a_missing_key_is_named_beside_those_that_exist(board):
    with pytest.raises(TunemillError, match=r"no server with the key 'bord' \(it has: board\)"):
        rpc.connect(board.config.model_copy(update={"key": "bord"}), patience=0)


@pytest.mark.parametrize("listens", [False, True])
def test_a_missing_or_silent_tracker_is_named(listens, monkeypatch):
    monkeypatch.setattr(rpc, "_ANSWER_SECONDS", 0.2)
    with socket.socket() as placeholder:
        placeholder.bind((HOST, 0))
        if listens:
            placeholder.listen()
        config = RpcConfig(host=HOST, port=placeholder.getsockname()[1], key="board")
        with pytest.raises(TunemillError, match="no RPC tracker answers"):
            rpc.connect(config, patience=0)
