"""What a benchmark ran on, and its clock and memory."""

import platform
import re
import time
from pathlib import Path

import torch


def processor() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads"


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def held(peak: bool) -> int:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:" if peak else "VmRSS:")[1].split()[0])


def reset_peak() -> None:
    torch.cuda.reset_peak_memory_stats() if torch.cuda.is_available() else Path("/proc/self/clear_refs").write_text("5")
