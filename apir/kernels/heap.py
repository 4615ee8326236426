"""Keeping freed CPU memory in the process, as PyTorch's allocator does on a GPU.

By default glibc gives it back to the system after each step, and faulting it in again costs about a tenth of the next.
"""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER_TRIM = 2**31 - 1
LARGEST_KEPT = 32 * 2**20
"""glibc's own limit. Larger blocks are mapped by themselves, and go back when they are freed."""
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


@cache
def keep_freed_memory() -> bool:
    """Returns whether it changed anything. It leaves alone a process whose user has tuned the allocator."""
    if platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USERS_SETTINGS):
        return False
    libc = ctypes.CDLL(None)
    return bool(libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_KEPT) and libc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM))


def is_keeping() -> bool:
    return keep_freed_memory.cache_info().currsize > 0 and keep_freed_memory()
