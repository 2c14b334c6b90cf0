"""Settings of a rank's process that make it compute faster on a CPU. None changes a result."""

import ctypes
import platform
import threading

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def use_threads(count: int) -> None:
    """Let the calling thread compute on `count` threads, and every other thread on itself alone.

    gloo's threads would otherwise start teams of their own. Once OpenMP has more threads than cores, it puts them
    to sleep between any two operations.
    """
    import torch

    torch.set_num_threads(count)
    torch.get_num_threads()  # a thread takes the latest count once, when it first asks
    others = threading.Thread(target=torch.set_num_threads, args=(1,))
    others.start()
    others.join()


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, which then has to find and clear its pages for the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
