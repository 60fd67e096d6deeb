"""Which of the CPUs that this process may use work well together.

A kernel's threads wait for the slowest of them, so one on an efficiency core, or on a socket
that is far from the weights, holds all the others up.
"""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

Core = tuple[int, ...]
"""The hardware threads of one physical core, by Linux's CPU numbers."""

_DEVICES = Path("/sys/devices")
# The performance cores of one processor differ by up to a sixth, through their highest clocks.
_LEAST_CAPACITY = 0.8


def cores() -> list[Core]:
    found: dict[str, Core] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(_folder(cpu) / "topology/thread_siblings_list") or str(cpu)
        found[siblings] = (*found.get(siblings, ()), cpu)
    return list(found.values())


def like_cores(at_least: int = 1) -> list[Core]:
    """The performance cores of one socket. If those are too few, those of all, and then all."""
    every = cores()
    fast = _performance_cores(every)
    near = max(_by_socket(fast), key=len)
    ordered = list(dict.fromkeys([*near, *fast, *every]))
    return next((ordered[: len(each)] for each in (near, fast) if len(each) >= at_least), ordered)


def best_cpus(count: int) -> set[int]:
    """That many CPUs, if there are. Two share a core only when the cores have run out."""
    by_rank = itertools.chain(*itertools.zip_longest(*like_cores(count)))
    return set(itertools.islice((cpu for cpu in by_rank if cpu is not None), count))


def _performance_cores(cores: list[Core]) -> list[Core]:
    """Intel lists its efficiency cores, and Arm gives each core a capacity."""
    atoms = set(_listed(_read(_DEVICES / "cpu_atom/cpus")))
    cores = [core for core in cores if core[0] not in atoms] or cores
    capacities = {core: int(_read(_folder(core[0]) / "cpu_capacity") or 0) for core in cores}
    least = _LEAST_CAPACITY * max(capacities.values())
    return [core for core in cores if capacities[core] >= least]


def _by_socket(cores: list[Core]) -> Iterable[list[Core]]:
    """Sockets in one NUMA node count as one: many virtual machines give each CPU its own."""
    first_of_node: dict[str | None, str] = {}
    sockets: dict[str, list[Core]] = {}
    for core in cores:
        folder = _folder(core[0])
        node = next((each.name for each in folder.glob("node[0-9]*")), None)
        socket = first_of_node.setdefault(node, _read(folder / "topology/physical_package_id"))
        sockets.setdefault(socket, []).append(core)
    return sockets.values()


def _listed(text: str) -> Iterable[int]:
    """The numbers of a list such as `0-3,8`."""
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        yield from range(int(first), int(last or first) + 1)


def _folder(cpu: int) -> Path:
    return _DEVICES / f"system/cpu/cpu{cpu}"


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
