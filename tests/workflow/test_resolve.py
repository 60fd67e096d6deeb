import platform

import pytest

from tunemill.config.target import TargetConfig
from tunemill.errors import TunemillError
from tunemill.support import machine
from tunemill.targets.instructions import why_not_here
from tunemill.targets.resolve import resolve_target
from tunemill.targets.tvm_target import tvm_target


def resolve(target, **settings):
    return resolve_target(TargetConfig(target=target, **settings))


def test_host_is_this_processor_and_runs_here(host_target):
    assert host_target.tvm["mcpu"] != "generic"
    assert host_target.threads == machine.host_cores()
    assert host_target.features
    assert why_not_here(host_target) is None


def test_instructions_that_a_virtual_machine_hides_are_not_used(host_target, monkeypatch):
    hidden = host_target.features[-1]
    monkeypatch.setattr(
        "tunemill.targets.resolve.host_features", lambda: {*host_target.features} - {hidden}
    )
    assert hidden not in resolve("host").features


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the masked model is an x86 one")
@pytest.mark.parametrize("model", ["haswell", "skylake-avx512"])
def test_a_masked_processor_model_gets_the_instructions_that_are_there(model, monkeypatch):
    real = resolve(f"llvm -mtriple=x86_64-linux-gnu -mcpu={model}")
    monkeypatch.setattr("tvm.target.codegen.llvm_get_system_cpu", lambda: "nocona")
    monkeypatch.setattr("tunemill.targets.resolve.host_features", lambda: {*real.features})
    masked = resolve("host")
    assert (masked.features, masked.cpu.vector_bytes) == (real.features, real.cpu.vector_bytes)
    assert "avx" not in resolve("llvm -mcpu=nocona").features  # a named model is taken as it is


@pytest.mark.parametrize(
    "target", ["llvm -num-cores 1", "llvm --num-cores=1", {"kind": "llvm", "num-cores": "1"}]
)
def test_plain_llvm_as_older_scripts_write_it_gets_this_processor(target, host_target):
    resolved = resolve(target)
    assert (resolved.tvm["mcpu"], resolved.threads) == (host_target.tvm["mcpu"], 1)


@pytest.mark.parametrize(
    ("target", "vectors"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", (64, 32)),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -mattr=-avx512f", (32, 16)),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell", (32, 16)),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=nehalem", (16, 16)),
        ("raspberry-pi/4b-aarch64", (16, 32)),
    ],
)
def test_vector_width_and_registers_come_from_the_target(target, vectors):
    cpu = resolve(target).cpu
    assert (cpu.vector_bytes, cpu.vector_registers) == vectors


def test_a_foreign_target_is_its_own_host_and_does_not_run_here():
    target = resolve("llvm -mtriple=riscv64-linux-gnu -mcpu=sifive-u74")
    assert tvm_target(target).host.attrs["mtriple"] == "riscv64-linux-gnu"
    assert "is for riscv64" in why_not_here(target)


def test_a_remote_device_keeps_its_own_cores():
    target = resolve("llvm -mtriple=aarch64-linux-gnu -num-cores 96", rpc={"key": "board"})
    assert (target.threads, target.processor) == (96, "rpc:board")


def test_a_cuda_tag_resolves_without_a_gpu():
    target = resolve("nvidia/geforce-rtx-3070")
    assert (target.tvm["arch"], target.cpu) == ("sm_86", None)
    assert tvm_target(target).host.kind.name == "llvm"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswel", "did you mean 'haswell'"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "no mcpu 'haswell' for aarch64"),
        ("llvm -mtriple=armfoo", "no supported architecture"),
        ("llvm -mcpus=haswell", "mcpus"),
        ("llvm -num-cores many", "positive whole number"),
        ("nvidia/geforce-rtx-307", "did you mean 'nvidia/geforce-rtx-3070'"),
    ],
)
def test_a_misspelt_target_is_refused(target, message):
    with pytest.raises(TunemillError, match=message):
        resolve(target)


def test_host_cannot_describe_a_remote_device():
    with pytest.raises(TunemillError, match="describe the device"):
        resolve("host", rpc={"host": "192.0.2.1", "key": "board"})
