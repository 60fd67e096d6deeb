"""Sizes TVM's thread pool. TVM keeps one pool for each thread that calls it."""

import itertools
import os
import threading

from tunemill.errors import TunemillError
from tunemill.support.machine import usable_cpus
from tunemill.targets.target import Target

_SHARE_THE_CPUS = -3
"""TVM's affinity mode in which no worker is pinned, so several callers' workers can spread out."""


class _Pool(threading.local):
    threads = 0
    is_lost = False


_pool = _Pool()
os.register_at_fork(after_in_child=lambda: setattr(_pool, "is_lost", _pool.threads > 0))


def default_threads(target: Target) -> int:
    """Workers spin while they wait, so more workers than CPUs would be very slow."""
    return min(target.threads, usable_cpus())


def use_threads(threads: int) -> None:
    """For kernels launched from the calling thread, whatever the environment's variables say."""
    if _pool.is_lost and threads > 1:
        raise TunemillError(
            "this bundle runs on TVM's threads, which were lost in a fork; compile it again, or "
            "make the first call after the fork"
        )
    if _pool.threads == threads:
        return
    allowed = sorted(os.sched_getaffinity(0))
    # A pool gets one worker per listed CPU when it is first used, and can never grow afterwards.
    cpus = itertools.islice(itertools.cycle(allowed), max(threads, len(allowed)))
    import tvm_ffi

    configure = tvm_ffi.get_global_func("runtime.config_threadpool")
    configure(_SHARE_THE_CPUS, threads, [str(cpu) for cpu in cpus])
    _pool.threads = threads
