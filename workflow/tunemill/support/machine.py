"""This machine: what it is, and how many threads to use on it."""

import functools
import hashlib
import os
import platform
import re
from pathlib import Path

_THREAD_VARIABLES = (
    "TVM_NUM_THREADS",
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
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


def physical_cores() -> int:
    """The cores that this process may use, with hardware threads counted once."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)


def thread_environment(threads: int) -> dict[str, str]:
    """The variables that size the thread pools of a process that is yet to start."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def set_threads(threads: int) -> None:
    """Call this before importing TVM or PyTorch: Snakemake sets these to its own budget."""
    os.environ.update(thread_environment(threads))


def keep_blas_serial() -> None:
    """Call this before importing NumPy in a job that computes between its timings. OpenBLAS's
    idle threads spin, and a kernel that shares a core with one takes 4 ms, whatever its size."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
