"""Let glibc reuse the memory of freed arrays. It would unmap each, and the next would fault every page in again."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """For processes of our own: it lasts, so a program that only imports llmprof is left alone."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps its own


def release_freed_memory() -> None:
    """Give it back to the system, for the next stage's processes to use."""
    if libc := _glibc():
        libc.malloc_trim(0)
