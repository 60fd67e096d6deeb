import fcntl
import multiprocessing
import os
import time

import pytest

from tunemill.config.base import check_name
from tunemill.support import machine, machine_lock
from tunemill.support.machine_lock import busy_machine, quiet_machine

FORK = multiprocessing.get_context("fork")


def hold(kind, seconds, log):
    with getattr(machine_lock, f"{kind}_machine")():
        started = time.monotonic()
        time.sleep(seconds)
        with log.open("a") as file:
            print(kind, started, time.monotonic(), file=file)


def work_then_time(log):
    for _ in range(5):
        with busy_machine():
            hold("busy", 0.01, log)
            hold("quiet", 0.02, log)


def test_nothing_overlaps_a_measurement_and_nested_holders_do_not_deadlock(tmp_path):
    log = tmp_path / "turns"
    processes = [FORK.Process(target=work_then_time, args=(log,)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    turns = [line.split() for line in log.read_text().splitlines()]
    assert len(turns) == 40
    for turn in turns:
        for other in turns:
            if turn[0] == "quiet" and other is not turn:
                assert float(turn[2]) < float(other[1]) or float(other[2]) < float(turn[1])


def meet_while_busy(barrier):
    with busy_machine():
        barrier.wait(60)


def test_work_runs_side_by_side():
    barrier = FORK.Barrier(2)
    other = FORK.Process(target=meet_while_busy, args=(barrier,))
    other.start()
    meet_while_busy(barrier)
    other.join()
    assert other.exitcode == 0


def time_for_ever(started):
    with quiet_machine():
        started.set()
        time.sleep(3600)


def test_a_killed_holder_frees_the_machine():
    started = FORK.Event()
    holder = FORK.Process(target=time_for_ever, args=(started,))
    holder.start()
    assert started.wait(60)
    probe = os.open(machine_lock._lock.folder / "tunemill-machine.lock", os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    holder.kill()
    holder.join()
    fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    os.close(probe)


def test_machine_name_is_safe_in_paths_whatever_the_host_is_called(monkeypatch):
    before = machine.machine_name()
    monkeypatch.setattr("platform.node", lambda: "../$(x) y.example.org")
    assert check_name(machine.machine_name()) != before
