"""This machine: what it is, and how many threads to use on it. Needs only the standard library."""

import functools
import hashlib
import os
import platform
import re
from pathlib import Path

from tunemill.support import cgroups, topology

_THREAD_VARIABLES = (
    "TVM_NUM_THREADS",
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
)
# These pin or limit only the runners that use OpenMP. With the first five, loading OpenMP also
# pins the loading thread to one place, and every pool that it starts later inherits that.
_OPENMP_PLACEMENT = (
    *("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET"),
    *("OMP_THREAD_LIMIT", "OMP_DYNAMIC"),
)


@functools.cache
def processor_name() -> str:
    """Virtual machines give many processors one name, so the model's number is part of it."""
    first_processor = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first_processor, re.MULTILINE))
    name = " ".join(facts.get("model name", platform.machine()).split())
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = "/".join(facts[key] for key in keys if key in facts)
    return f"{name} ({numbers})" if numbers else name


def machine_name() -> str:
    """Names this machine in paths and tables. It differs between hosts and between processors."""
    host = re.sub(r"[^A-Za-z0-9]+", "-", platform.node().split(".")[0])[:24].strip("-")
    digest = hashlib.sha256(f"{platform.node()} {processor_name()}".encode()).hexdigest()
    return f"{host or 'machine'}-{digest[:6]}"


def usable_cpus() -> int:
    """How many threads can run at once: the CPUs of the affinity mask, within the cgroup's quota.

    A fraction of a CPU is dropped: Linux stops all of a group's threads once its quota is spent.
    """
    allowed, quota = len(os.sched_getaffinity(0)), cgroups.cpu_quota()
    return allowed if quota is None else max(min(allowed, int(quota)), 1)


def physical_cores() -> int:
    """The cores that this process may use, with hardware threads counted once."""
    return min(len(topology.cores()), usable_cpus())


def host_cores() -> int:
    """Those of them that one call should use: the performance cores of one socket."""
    return min(len(topology.like_cores()), usable_cpus())


def thread_shortage(threads: int) -> str | None:
    """If this machine cannot run that many at once, words that can follow a target's name."""
    if threads <= (usable := usable_cpus()):
        return None
    return (
        f"has {threads} threads and this machine lets it use {usable} CPU(s), so it is timed with "
        f"{usable}; lower `threads`, or tune and time it on a machine that has {threads}"
    )


def keep_to_like_cores(threads: int) -> None:
    """For the threads and processes that start from now on, so that all get the same cores."""
    os.sched_setaffinity(0, [cpu for core in topology.like_cores(threads) for cpu in core])


def thread_environment(threads: int) -> dict[str, str]:
    """The variables that size the thread pools of a process that is yet to start."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def child_environment(threads: int) -> dict[str, str]:
    """The whole environment of a process that is to be timed."""
    kept = {name: value for name, value in os.environ.items() if name not in _OPENMP_PLACEMENT}
    return kept | thread_environment(threads)


def set_threads(threads: int) -> None:
    """Call this before importing TVM or PyTorch: Snakemake sets these to its own budget."""
    ignore_openmp_placement()
    os.environ.update(thread_environment(threads))


def ignore_openmp_placement() -> None:
    """Call this before importing TVM or PyTorch, in a process that times or counts its CPUs."""
    for name in _OPENMP_PLACEMENT:
        os.environ.pop(name, None)


def keep_blas_serial() -> None:
    """Call this before importing NumPy in a job that computes between its timings. OpenBLAS's
    idle threads spin, and a kernel that shares a core with one takes 4 ms, whatever its size."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
