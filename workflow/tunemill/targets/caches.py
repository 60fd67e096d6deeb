"""This machine's caches, and how its cores share them."""

import os
from pathlib import Path

from tunemill.targets.target import TYPICAL_CACHES, Cache

_CPUS = Path("/sys/devices/system/cpu")


def host_caches() -> tuple[Cache, ...]:
    """The typical ones if Linux does not give two levels, as on some virtual machines."""
    cpu = _CPUS / f"cpu{min(os.sched_getaffinity(0))}"
    caches = []
    for size in sorted(cpu.glob("cache/index*/size")):
        kibibytes = int(size.read_text().strip().removesuffix("K"))
        if kibibytes and size.with_name("type").read_text().strip() != "Instruction":
            sharers = _count(size.with_name("shared_cpu_map"))
            cores = max(sharers // _count(cpu / "topology/thread_siblings"), 1)
            caches.append(Cache(bytes=kibibytes << 10, cores=cores))
    return tuple(caches) if len(caches) > 1 else TYPICAL_CACHES


def _count(mask: Path) -> int:
    """The hardware threads in a mask such as `0000,00000011`."""
    return int(mask.read_text().replace(",", ""), 16).bit_count()
