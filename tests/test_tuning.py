"""The settings of a rank's process."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks

THREADS = """
import threading, torch
from nemo_kd.processes.children import use_threads
use_threads(3)
other = threading.Thread(target=lambda: print(torch.get_num_threads()))
other.start(), other.join()
print(torch.get_num_threads())
"""
FAULTS = """
import resource
from nemo_kd.processes.children import keep_freed_memory
keep_freed_memory()
b"x" * 2**26
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"y" * 2**26
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def printed(script):
    return [int(word) for word in subprocess.check_output([sys.executable, "-c", script]).split()]


def test_only_the_calling_thread_computes_in_parallel():
    assert printed(THREADS) == [1, 3]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_used_again():
    assert printed(FAULTS)[0] < 16  # fresh memory would take 32 huge pages, or 16,384 small ones


def gloos_policies():
    threads = [thread for thread in Path("/proc/self/task").iterdir() if "gloo" in (thread / "comm").read_text()]
    return {os.sched_getscheduler(int(thread.name)) for thread in threads}


@pytest.mark.stack
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_gloos_threads_preempt_no_other():
    assert run_ranks(gloos_policies, 2, on_gpu=False) == [{os.SCHED_BATCH}] * 2
