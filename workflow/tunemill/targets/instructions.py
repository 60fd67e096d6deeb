"""Instruction sets: those that compiled kernels may use, and those that this processor has."""

import functools
import platform
import re
from pathlib import Path

from tunemill.errors import TunemillError
from tunemill.targets.target import Target

# LLVM's name for each set that it may emit for numeric code, and Linux's flag for it. LLVM's
# other features are tuning hints and system instructions, which virtual machines often hide.
LINUX_FLAGS = {
    "x86_64": {
        "sse2": "sse2",
        "sse3": "pni",
        "ssse3": "ssse3",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "sse4a": "sse4a",
        "popcnt": "popcnt",
        "lzcnt": "abm",
        "movbe": "movbe",
        "bmi": "bmi1",
        "bmi2": "bmi2",
        "tbm": "tbm",
        "f16c": "f16c",
        "fma": "fma",
        "fma4": "fma4",
        "xop": "xop",
        "gfni": "gfni",
        "avx": "avx",
        "avx2": "avx2",
        "avxvnni": "avx_vnni",
        "avx512f": "avx512f",
        "avx512bw": "avx512bw",
        "avx512cd": "avx512cd",
        "avx512dq": "avx512dq",
        "avx512vl": "avx512vl",
        "avx512ifma": "avx512ifma",
        "avx512vbmi": "avx512vbmi",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512vnni": "avx512_vnni",
        "avx512bitalg": "avx512_bitalg",
        "avx512vpopcntdq": "avx512_vpopcntdq",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
    },
    "aarch64": {
        "neon": "asimd",
        "lse": "atomics",
        "rdm": "asimdrdm",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "dotprod": "asimddp",
        "i8mm": "i8mm",
        "bf16": "bf16",
        "sve": "sve",
        "sve2": "sve2",
    },
}


def architecture(triple: str) -> str:
    """The first part of an LLVM triple, as Linux spells it."""
    name = triple.split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


@functools.cache
def host_features() -> frozenset[str]:
    """This processor's instruction sets, by LLVM's names."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.M)
    flags = set(line[1].split()) if line else set()
    known = LINUX_FLAGS.get(platform.machine(), {})
    return frozenset(feature for feature, flag in known.items() if flag in flags)


def why_not_here(target: Target) -> str | None:
    """What keeps this processor from running code built for the target, if anything."""
    triple = target.tvm.get("host", target.tvm).get("mtriple")
    if triple and architecture(triple) != platform.machine():
        return f"is for {architecture(triple)} and this machine is {platform.machine()}"
    missing = sorted(set(target.features) - host_features())
    if missing:
        return f"needs instructions that this processor lacks ({', '.join(missing)})"
    return None


def check_runs_here(target: Target) -> None:
    """A message now, in place of SIGILL later."""
    if obstacle := why_not_here(target):
        raise TunemillError(
            f"target {target.name} {obstacle}; use a matching machine, directly or through "
            "rpc, or tune for this one"
        )
