import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tunemill.errors import ModelError, TunemillError
from tunemill.pipeline.supervisor import Fault, supervise
from tunemill.support.machine_lock import busy_machine, quiet_machine


def raising(error):
    def work():
        raise error

    return work


def fill_the_disk():
    try:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except OSError as error:
        raise ModelError("fail_export", "cannot save the program") from error


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda: None, None),
        (raising(ModelError("fail_load", "no\nsuch model")), Fault("no such model", "fail_load")),
        (raising(KeyError("x")), Fault("KeyError: 'x'")),
        (lambda: sys.exit(0), Fault("SystemExit: 0")),
        (lambda: os._exit(0), Fault("the process exited with code 0 before it had finished")),
        (lambda: signal.raise_signal(signal.SIGSEGV), Fault("the process crashed with SIGSEGV")),
        (raising(TunemillError("no tracker")), Fault("no tracker", of_machine=True)),
    ],
)
def test_each_way_to_end_is_told_apart(work, expected, tmp_path):
    assert supervise(work, tmp_path / "log").fault == expected


def test_a_full_disk_is_the_machines_fault_even_when_a_stage_blames_the_model(tmp_path):
    fault = supervise(fill_the_disk, tmp_path / "log").fault
    assert fault.of_machine
    assert "No space left" in fault.reason


def test_output_and_traceback_go_to_the_log(tmp_path):
    def work():
        os.write(1, b"from native code\n")
        raise ValueError("from Python")

    supervise(work, tmp_path / "log")
    assert "from native code\nTraceback" in (tmp_path / "log").read_text()


def test_a_hang_ends_with_all_its_processes(tmp_path):
    def work():
        subprocess.run(f"sleep 3600 & echo $! > {tmp_path}/orphan", shell=True)
        time.sleep(3600)

    assert supervise(work, tmp_path / "log", minutes=0.015).fault.status == "timeout"
    assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))


def test_a_crash_is_noticed_while_a_grandchild_holds_the_pipe(tmp_path):
    def work():
        if os.fork() == 0:
            time.sleep(3600)
        os._exit(3)

    assert "exited with code 3" in supervise(work, tmp_path / "log").fault.reason


def test_a_memory_overrun_is_stopped(tmp_path):
    limit = psutil.Process().memory_info().rss / 2**30 + 0.05

    def work():
        hoard = b"x" * int(limit * 2**30)
        time.sleep(3600)
        return hoard

    assert "over the limit" in supervise(work, tmp_path / "log", memory_gb=limit).fault.reason


def test_waiting_for_the_machine_is_not_a_hang(tmp_path):
    def time_something():
        with quiet_machine():
            timing.set()
            time.sleep(2)

    context = multiprocessing.get_context("fork")
    timing = context.Event()
    other = context.Process(target=time_something)
    other.start()
    timing.wait()
    ending = supervise(busy_machine()(lambda: None), tmp_path / "log", minutes=0.015)
    other.join()
    assert ending.fault is None
