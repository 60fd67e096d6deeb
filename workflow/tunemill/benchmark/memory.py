"""This process's resident memory."""

import ctypes

import psutil


def resident_bytes() -> int:
    """Without what has been freed, which a later allocation would otherwise reuse unseen."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss
