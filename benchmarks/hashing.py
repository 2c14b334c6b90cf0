"""The rate at which a 4 GB model is hashed whole, in turn with a plain read of its files."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
from convert import SIZES
from machine import processor

from nemo_kd import checkpoints
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.commands.shell import positive
from nemo_kd.config.models import StudentConfig


def read(files: list[Path]) -> None:
    buffer = bytearray(2**20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def measured(work: Callable[[], object], evicted: list[Path]) -> tuple[float, int]:
    """Seconds and bytes read, after these files have left the page cache."""
    for path in evicted:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, started = psutil.Process().io_counters().read_chars, time.perf_counter()
    work()
    return time.perf_counter() - started, psutil.Process().io_counters().read_chars - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = Path(scratch, "model"), Path(scratch, "cache")
        checkpoints.write_hf(random_model(StudentConfig(architecture=SIZES), None, None, seed=0), folder)
        os.sync()
        files = list(folder.glob("*.safetensors"))
        size = sum(file.stat().st_size for file in files)

        def fingerprint() -> str:
            return checkpoints.open_model(folder, cache_dir=cache).identity.fingerprint

        print(f"{size / 1e9:.1f} GB on {processor()}, medians of {options.rounds} rounds")
        print("| The files are | Plain read, GB/s | Hashing, GB/s | Time against the read | Bytes read | Asked again |")
        print("|---" * 6 + "|")
        for name, evicted in {"On disk": files, "In the page cache": []}.items():
            rounds = []
            for _ in range(options.rounds):
                shutil.rmtree(cache, ignore_errors=True)
                plain, _ = measured(lambda: read(files), evicted)
                first, count = measured(fingerprint, evicted)
                rounds.append((plain, first, first / plain, count, measured(fingerprint, [])[0]))
            plain, first, ratio, count, again = map(median, zip(*rounds, strict=True))
            rates = f"{size / plain / 1e9:.1f} | {size / first / 1e9:.1f} | {ratio:.2f}×"
            print(f"| {name} | {rates} | {count / size:.1%} | {1000 * again:.0f} ms |")


if __name__ == "__main__":
    main()
