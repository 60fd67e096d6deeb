"""Limits and layouts that this machine lacks, in folders laid out as Linux's /proc and /sys."""

import json
import os
import time
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from tunemill.cli import app
from tunemill.config.target import TargetConfig
from tunemill.pipeline.supervisor import supervise
from tunemill.runtime.threads import default_threads
from tunemill.support import cgroups, machine, topology
from tunemill.targets.resolve import threads_for

V2 = "0::/job/step", "/", "cgroup2 cgroup2 rw"
V1 = "4:cpu,cpuacct:/job/step\n3:memory:/job/step\n0::/", "/", "cgroup cgroup rw,cpu,memory"
V1_CONTAINER = "4:cpu,memory:/docker/abc", "/docker/abc", "cgroup cgroup rw,cpu,memory"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def enter(kind, files):
        membership, root, filesystem = kind
        mount = f"30 20 0:25 {root} {tmp_path}/my\\040groups rw shared:4 - {filesystem}"
        write(tmp_path / "proc", {"cgroup": membership, "mountinfo": mount})
        write(tmp_path / "my groups", files)

    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path / "proc")
    return enter


@pytest.fixture
def processor(tmp_path, monkeypatch, cgroup):
    """Each core is its CPUs, its socket, its NUMA node and its capacity."""

    def describe(cores, atoms=None):
        files = {"cpu_atom/cpus": atoms} if atoms else {}
        for cpus, socket, node, capacity in cores:
            for folder in (f"system/cpu/cpu{cpu}" for cpu in cpus):
                files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, cpus))
                files[f"{folder}/topology/physical_package_id"] = socket
                files[f"{folder}/node{node}/cpulist"] = ""
                files[f"{folder}/cpu_capacity"] = capacity
        write(tmp_path / "sys", files)
        allowed = {cpu for cpus, *_ in cores for cpu in cpus}
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)

    monkeypatch.setattr(topology, "_DEVICES", tmp_path / "sys")
    return describe


def like(count):
    return [((cpu,), 0, 0, 1024) for cpu in range(count)]


@pytest.mark.parametrize(
    ("kind", "files", "usable"),
    [
        (V2, {"job/step/cpu.max": "max 100000"}, 8),
        (V2, {"job/step/cpu.max": "600000 100000", "job/cpu.max": "250000 100000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "1600000 100000"}, 8),
        (V2, {"other/cpu.max": "100000 100000", "cpu.max": "nonsense"}, 8),
        (V1, {"job/cpu.cfs_quota_us": 150000, "job/cpu.cfs_period_us": 50000}, 3),
        (V1, {"job/cpu.cfs_quota_us": -1, "job/cpu.cfs_period_us": 100000}, 8),
        (V1_CONTAINER, {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_a_cpu_quota_limits_the_threads(cgroup, processor, kind, files, usable):
    processor(like(8))
    cgroup(kind, files)
    assert machine.usable_cpus() == threads_for(TargetConfig()) == usable
    assert default_threads(SimpleNamespace(threads=64)) == usable


@pytest.mark.parametrize(
    ("kind", "files", "limit"),
    [
        (V2, {"job/step/memory.max": "max"}, None),
        (V2, {"job/step/memory.max": "max", "job/memory.max": 5000}, 5000),
        (V1, {"job/step/memory.limit_in_bytes": 9223372036854771712}, None),
        (V1, {"job/step/memory.limit_in_bytes": 7000}, 7000),
        (V1_CONTAINER, {"memory.stat": "cache 1\nhierarchical_memory_limit 3000"}, 3000),
    ],
)
def test_the_memory_limit_is_the_lowest_of_the_group_and_its_ancestors(cgroup, kind, files, limit):
    cgroup(kind, files)
    assert cgroups.memory_limit() == limit


@pytest.mark.parametrize("memory_gb", [None, 10_000])
def test_a_job_is_stopped_below_its_cgroups_memory_limit(cgroup, tmp_path, memory_gb):
    cgroup(V2, {"job/memory.max": psutil.Process().memory_info().rss // 100})
    ending = supervise(lambda: time.sleep(60), tmp_path / "log", memory_gb=memory_gb)
    assert "the job's cgroup has" in ending.fault.reason


TWO_SOCKETS = [((core, core + 8), core % 2, core % 2, 1024) for core in range(8)]
SOCKET_PER_CPU = [((cpu,), cpu, 0, 1024) for cpu in range(4)]
INTEL_HYBRID = [((0, 1), 0, 0, 1024), ((2, 3), 0, 0, 1024), *like(8)[4:]]
BIG_LITTLE = [((cpu,), 0, 0, size) for cpu, size in enumerate((400, 400, 400, 900, 1024))]


@pytest.mark.parametrize(
    ("cores", "atoms", "threads", "cpus"),
    [
        (TWO_SOCKETS, None, 4, {0, 2, 4, 6, 8, 10, 12, 14}),
        (SOCKET_PER_CPU, None, 4, {0, 1, 2, 3}),
        (INTEL_HYBRID, "4-7", 2, {0, 1, 2, 3}),
        (BIG_LITTLE, None, 2, {3, 4}),
    ],
)
def test_host_is_the_performance_cores_of_one_socket(
    processor, monkeypatch, cores, atoms, threads, cpus
):
    processor(cores, atoms)
    masks = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, mask: masks.append(set(mask)))
    assert threads_for(TargetConfig()) == threads
    assert threads_for(TargetConfig(target=f"llvm -num-cores {len(cores)}")) == len(cores)
    machine.keep_to_like_cores(threads)
    machine.keep_to_like_cores(len(cores))
    assert masks == [cpus, os.sched_getaffinity(0)]


def test_two_threads_share_a_core_only_when_the_cores_run_out(processor):
    processor(TWO_SOCKETS)
    assert topology.best_cpus(3) == {0, 2, 4}
    assert topology.best_cpus(9) == set(range(9))


def test_doctor_gives_the_limits_and_warns_of_too_many_threads(cgroup, tmp_path):
    cgroup(V2, {"cpu.max": "100000 100000", "memory.max": 2**29})
    config = tmp_path / "config.yaml"
    config.write_text("models: [torchvision:resnet18]\ntargets: [{threads: 64}]")
    result = CliRunner().invoke(app, ["doctor", "--configfile", str(config), "--json"])
    details = {row["check"]: row["detail"] for row in json.loads(result.stdout)}
    assert "allows 1 CPU" in details["cores"] and "allows 0.5 GiB" in details["memory"]
    assert "has 64 threads and this machine lets it use 1" in details["target host"]
