"""Benchmarks through a real tracker and server."""

import socket

import pytest

from tunemill.benchmark.runners.remote import RemoteEngine
from tunemill.config.target import RpcConfig
from tunemill.errors import TunemillError
from tunemill.profiling.table import time_kernels
from tunemill.timing import rpc


def test_a_benchmark_outlasts_a_restart_of_the_server(measure, built, board, monkeypatch):
    time, calls = RemoteEngine.time, []

    def time_or_restart(engine, call, count):
        calls.append(count)
        if len(calls) == 12:
            board.server.terminate()
            board.start()
        return time(engine, call, count)

    monkeypatch.setattr(RemoteEngine, "time", time_or_restart)
    measurement, rows = measure(
        untuned=built.bundle, rpc=board.config, against=["onnxruntime", "tvm_untuned"]
    )

    assert len(calls) > 12
    statuses = {"tvm": "pass", "eager": "skipped", "onnxruntime": "skipped", "tvm_untuned": "pass"}
    assert {name: row.status for name, row in rows.items()} == statuses
    assert (len(rows["tvm"].blocks), rows["tvm"].speedup, rows["eager"].blocks) == (6, None, ())
    assert measurement.threads == built.target.threads
    assert measurement.kernels and measurement.peak_gflops is None


def test_kernels_are_timed_on_the_device(built, board):
    [table] = time_kernels(built.bundle, rpc=board.config)
    assert table.rows and all(row.time_us > 0 for row in table.rows)


def test_a_missing_tracker_fails_the_job_and_not_the_model(measure, monkeypatch):
    connect = rpc.connect
    monkeypatch.setattr(rpc, "connect", lambda config, patience: connect(config, patience=0))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(TunemillError, match="no RPC tracker answers"):
            measure(rpc=RpcConfig(port=unused.getsockname()[1], key="board"))
