"""Time and memory of converting a 4 GB checkpoint, beside `cp -r`. Each step runs in a new process."""

import argparse
import math
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from nemo_kd import checkpoints, convert
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.config.models import StudentConfig

SIZES = {"num_layers": 16, "hidden_size": 2048, "ffn_hidden_size": 6144, "num_attention_heads": 16, "vocab_size": 32000}
STEPS = {
    "Hugging Face to Megatron, TP 2 × PP 2": ["--to", "megatron", "--tp", "2", "--pp", "2"],
    "to TP 4": ["--tp", "4", "--pp", "1"],
    "to NeMo 2": ["--to", "nemo"],
    "to Hugging Face": ["--to", "hf"],
}


def status(name: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1000


def timed_convert(arguments: list[str]) -> tuple[float, float]:
    """Seconds, and MB above start-up."""
    Path("/proc/self/clear_refs").write_text("5")
    loaded, started = status("VmRSS"), time.perf_counter()
    assert convert.main(arguments) == 0
    return time.perf_counter() - started, status("VmHWM") - loaded


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = random_model(StudentConfig(architecture=SIZES), None, None, seed=0)
    largest_tensor = max(map(math.prod, model.shapes.values())) * 4 / 1e6
    lines = ["| Step | Seconds | `cp -r` | Ratio | MB above start-up | Largest file + 2 tensors |", "|---" * 6 + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "0")
        checkpoints.write_hf(model, source)
        for index, (name, flags) in enumerate(STEPS.items(), 1):
            target = Path(scratch, str(index))
            os.sync()
            started = time.perf_counter()
            subprocess.run(["cp", "-r", "--reflink=never", source, target], check=True)
            copying = time.perf_counter() - started
            shutil.rmtree(target)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, megabytes = pool.submit(timed_convert, [str(source), str(target), *flags]).result()
            bound = max(file.stat().st_size for file in target.rglob("*")) / 1e6 + 2 * largest_tensor
            times = f"{seconds:.1f} | {copying:.1f} | {seconds / copying:.1f}×"
            lines.append(f"| {name} | {times} | {megabytes:,.0f} | {bound:,.0f} |")
            shutil.rmtree(source)
            source = target
    print(f"{sum(map(math.prod, model.shapes.values())) * 4 / 1e9:.1f} GB", *lines, sep="\n")


if __name__ == "__main__":
    main()
