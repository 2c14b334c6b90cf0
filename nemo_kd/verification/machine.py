"""What a bug report needs to say about this machine."""

import platform
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from nemo_kd.portable.versions import FOR_DATASETS, FOR_LAUNCHING, SUPPORTED, installed
from nemo_kd.verification.findings import public

_OPTIONAL = ("transformer-engine", "flash-attn", "mamba-ssm", "triton", "multi-storage-client")


def describe_machine() -> dict[str, str]:
    names = ["nemo-kd", *SUPPORTED, *FOR_LAUNCHING, *FOR_DATASETS, *_OPTIONAL]
    facts = {
        "Packages": ", ".join(f"{name} {version}" for name in names if (version := installed(name))),
        "System": f"Python {platform.python_version()} on {platform.platform()}",
        "CPU": f"{psutil.cpu_count()} x {_processor()}, {psutil.virtual_memory().total / 2**30:.0f} GiB",
    }
    if not torch.cuda.is_available():
        return facts | {"GPU": "none"}
    return facts | {"GPU": _or_its_error(_cards), "CUDA": _or_its_error(_libraries)}


def _or_its_error(find: Callable[[], str]) -> str:
    """A wrong driver or cuDNN raises here, and that is what the report should say."""
    try:
        return find()
    except Exception as error:
        return f"unknown: {public(str(error))}"


def _cards() -> str:
    cards = Counter(
        f"{card.name} ({card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor})"
        for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    )
    return ", ".join(f"{count} x {card}" for card, count in cards.items())


def _libraries() -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    driver = _first_line(Path("/sys/module/nvidia/version"), "") or "unknown"
    return f"{torch.version.cuda}, driver {driver}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"


def _processor() -> str:
    return _first_line(Path("/proc/cpuinfo"), "model name").partition(": ")[2] or platform.machine()


def _first_line(file: Path, start: str) -> str:
    lines = file.read_text().splitlines() if file.exists() else []
    return next((line for line in lines if line.startswith(start)), "")
