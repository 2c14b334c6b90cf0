"""Time and memory of converting a 4 GB checkpoint, in turn with a `cp -r` that is flushed to disk as ours is."""

import argparse
import math
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from machine import processor

from nemo_kd import checkpoints, convert
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.commands.shell import positive
from nemo_kd.config.models import StudentConfig
from nemo_kd.files.owned import incoming

SIZES = {"num_layers": 16, "hidden_size": 2048, "ffn_hidden_size": 6144, "num_attention_heads": 16, "vocab_size": 32000}
STEPS = {
    "Hugging Face to Megatron, TP 2 × PP 2": ["--to", "megatron", "--tp", "2", "--pp", "2"],
    "to TP 4": ["--tp", "4", "--pp", "1"],
    "to NeMo 2": ["--to", "nemo"],
    "to Hugging Face": ["--to", "hf"],
}


def status(name: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1000


def flushed_copy(source: Path, target: Path) -> None:
    with incoming(target) as new:
        subprocess.run(["cp", "-rT", "--reflink=never", source, new.folder], check=True)


def conversion(source: Path, target: Path, flags: list[str]) -> None:
    assert convert.main([str(source), str(target), *flags]) == 0


def timed(work: Callable[[], None]) -> tuple[float, float]:
    """Seconds, and MB above start-up."""
    Path("/proc/self/clear_refs").write_text("5")
    loaded, started = status("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - started, status("VmHWM") - loaded


def in_new_process(work: Callable[..., None], source: Path, target: Path) -> tuple[float, float]:
    shutil.rmtree(target, ignore_errors=True)
    os.sync()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(timed, partial(work, source, target)).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["nemo_kd.checkpoints"])
    model = random_model(StudentConfig(architecture=SIZES), None, None, seed=0)
    sizes = [math.prod(shape) * model.dtype.itemsize for shape in model.shapes.values()]
    lines = [
        f"{sum(sizes) / 1e9:.1f} GB on {processor()}, medians of {options.rounds} rounds",
        "| Step | Seconds | Copy | Ratio | Range | MB above start-up | Largest file + 2 tensors |",
        "|---" * 7 + "|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "0")
        checkpoints.write_hf(model, source)
        for index, (name, flags) in enumerate(STEPS.items(), 1):
            target, rounds = Path(scratch, str(index)), []
            for _ in range(options.rounds):
                copying, _ = in_new_process(flushed_copy, source, target)
                seconds, megabytes = in_new_process(partial(conversion, flags=flags), source, target)
                rounds.append((seconds, copying, seconds / copying, megabytes))
            ours, copies, ratios, peaks = zip(*rounds, strict=True)
            bound = (max(file.stat().st_size for file in target.rglob("*")) + 2 * max(sizes)) / 1e6
            times = f"{median(ours):.1f} | {median(copies):.1f} | {median(ratios):.1f}×"
            spread = f"{min(ratios):.1f} to {max(ratios):.1f}"
            lines.append(f"| {name} | {times} | {spread} | {max(peaks):,.0f} | {bound:,.0f} |")
            shutil.rmtree(source)
            source = target
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
