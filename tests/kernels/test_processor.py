"""What a resolved target records of its processor."""

import json
import os

import pytest

from tunemill.config.target import TargetConfig
from tunemill.database.history import setup_key
from tunemill.targets import resolve
from tunemill.targets.resolve import resolve_target
from tunemill.targets.target import TYPICAL_CACHES, Target


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    """Describes a processor with two hardware threads in each core, as Linux would."""

    def describe(*levels):
        files = {"topology/thread_siblings": "00,00000003"}
        for index, values in enumerate(levels):
            for name, value in zip(("type", "size", "shared_cpu_map"), values, strict=True):
                files[f"cache/index{index}/{name}"] = value
        for name, value in files.items():
            path = tmp_path / f"cpu{min(os.sched_getaffinity(0))}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    monkeypatch.setattr(resolve, "_CPUS", tmp_path)
    return describe


def test_only_the_host_gets_this_machines_caches(sysfs, host_target):
    sysfs(
        ("Data", "48K", "00,00000003"),
        ("Instruction", "32K", "00,00000003"),
        ("Unified", "8192K", "00,000000ff"),
        ("Unified", "32768K", "ff,ffffffff"),
    )
    host = resolve_target(TargetConfig())
    assert (host.cpu.l1_bytes, host.cpu.l2_bytes) == (48 << 10, 2 << 20)
    assert [cache.cores for cache in host.cpu.caches] == [1, 4, 20]
    assert setup_key(host) == setup_key(host_target)
    for other in (
        TargetConfig(target="llvm -mtriple=riscv64-linux-gnu"),
        TargetConfig(target=f"llvm -mcpu={host.tvm['mcpu']}", rpc={"key": "board"}),
    ):
        assert resolve_target(other).cpu.caches == TYPICAL_CACHES


def test_a_machine_that_does_not_report_its_caches_gets_the_typical_ones(sysfs):
    sysfs()
    assert resolve_target(TargetConfig()).cpu.caches == TYPICAL_CACHES


def test_features_that_are_not_checked_at_load_are_still_recorded():
    target = resolve_target(
        TargetConfig(target="llvm -mtriple=x86_64-linux-gnu -mcpu=sapphirerapids")
    )
    assert {*target.features, "amx-int8"} <= set(target.cpu.features)


def test_a_version_1_target_keeps_its_key_and_its_caches(host_target, tmp_path):
    fields = host_target.model_dump(mode="json", exclude={"cpu": {"features", "caches"}})
    (tmp_path / "old.json").write_text(json.dumps({"format": Target.FORMAT, "version": 1} | fields))
    old = Target.read(tmp_path / "old.json")
    assert (old.cpu.l1_bytes, old.cpu.l2_bytes) == (32 << 10, 1 << 20)
    assert (old.cpu.features, setup_key(old)) == (host_target.features, setup_key(host_target))
