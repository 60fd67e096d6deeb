"""Instruction sets: those that compiled kernels may use, and those that this processor has."""

import functools
import platform
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunemill.errors import TunemillError

if TYPE_CHECKING:  # loading a bundle needs no pydantic
    from tunemill.targets.target import Target

# By LLVM's names, the sets that it may emit for numeric code. Its other features are tuning hints
# and system instructions, which virtual machines often hide.
INSTRUCTION_SETS = {
    "x86_64": (
        *("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "sse4a", "popcnt", "lzcnt", "movbe"),
        *("bmi", "bmi2", "tbm", "f16c", "fma", "fma4", "xop", "gfni", "avx", "avx2", "avxvnni"),
        *("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512ifma", "avx512vbmi"),
        *("avx512vbmi2", "avx512vnni", "avx512bitalg", "avx512vpopcntdq"),
        *("avx512bf16", "avx512fp16"),
    ),
    "aarch64": (
        *("neon", "lse", "rdm", "fullfp16", "fp16fml", "dotprod", "i8mm", "bf16", "sve", "sve2"),
    ),
}
# Linux's flag for a set, where the two names differ in more than punctuation.
_LINUX_FLAGS = {
    "sse3": "pni",
    "lzcnt": "abm",
    "bmi": "bmi1",
    "neon": "asimd",
    "lse": "atomics",
    "rdm": "asimdrdm",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
    "dotprod": "asimddp",
}


def architecture(triple: str) -> str:
    """The first part of an LLVM triple, as Linux spells it."""
    name = triple.split("-")[0]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


@functools.cache
def host_features() -> frozenset[str]:
    """This processor's instruction sets, by LLVM's names."""
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.M)
    flags = line[1].replace("_", "").split() if line else []
    known = INSTRUCTION_SETS.get(platform.machine(), ())
    return frozenset(s for s in known if _LINUX_FLAGS.get(s, s.replace(".", "")) in flags)


def why_not_here(target: "Target") -> str | None:
    """What keeps this processor from running code built for the target, if anything."""
    return why_not_runnable(target.tvm, target.features)


def why_not_runnable(tvm: Mapping[str, Any], features: Iterable[str]) -> str | None:
    triple = tvm.get("host", tvm).get("mtriple")
    if triple and architecture(triple) != platform.machine():
        return f"is for {architecture(triple)} and this machine is {platform.machine()}"
    missing = sorted(set(features) - host_features())
    if missing:
        return f"needs instructions that this processor lacks ({', '.join(missing)})"
    return None


def check_runs_here(target: "Target") -> None:
    """Raise a clear error, where running the code would end in SIGILL."""
    if obstacle := why_not_here(target):
        raise TunemillError(
            f"target {target.name} {obstacle}; use a matching machine, directly or through "
            "rpc, or tune for this one"
        )
