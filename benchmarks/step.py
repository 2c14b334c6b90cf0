"""A training step's time and peak memory: ours, stock NeMo's and TRL's, in turn, on the same shapes.

Needs the `benchmarks` extra. A round keeps each one's best step, and the table has the median of the rounds.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from machine import processor
from shapes import FOR_THIS_MACHINE, SHAPES, link_models, write_inputs

from nemo_kd.architecture.tensors import forward_flops, training_flops
from nemo_kd.backends import open_any
from nemo_kd.losses.products import prefers_onednn
from nemo_kd.training.speed import matmul_rate

PEERS = ["nemo", "trl", "trl_chunked"]
EVERYONE = [*PEERS, "ours", "recorded", "onednn"]  # only the last may use another matrix library than torch's


def watch(command: list[str], log: Path) -> float:
    """Run it, and return the most GB that its processes held together, shared pages counted once. 0 on a GPU."""
    peak = 0
    with log.open("w") as output:
        process = psutil.Popen([sys.executable, *command], stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(True)]))
            time.sleep(2)
    if process.returncode:
        sys.exit(log.read_text()[-3000:])
    return 0 if torch.cuda.is_available() else peak / 1e9


def measure(who: str, name: str, folder: Path) -> tuple[float, float]:
    keys, log = write_inputs(SHAPES[name], folder), folder / "log"
    if who in PEERS:
        together = watch([str(Path(__file__).with_name("peers.py")), who, name, str(folder)], log)
        rows = [json.loads(next(line for line in log.read_text().splitlines() if line.startswith('{"step_seconds')))]
    else:
        os.environ["NEMO_KD_ONEDNN"] = "1" if who == "onednn" else "0"
        if who == "recorded":
            keys.append(f"teacher.logits={folder / 'logits'}")
            watch(["-m", "nemo_kd.record", *keys], log)
        shutil.rmtree(folder / "run", ignore_errors=True)
        together = watch(["-m", "nemo_kd.train", *keys, f"out_dir={folder / 'run'}"], log)
        rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()][1:]
    return min(row["step_seconds"] for row in rows), max(together, rows[-1]["peak_memory_gb"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=FOR_THIS_MACHINE)
    parser.add_argument("--who", nargs="+", choices=EVERYONE, default=EVERYONE[: None if prefers_onednn() else -1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs=2, metavar=("STUDENT", "TEACHER"), help="in place of each shape's own")
    options = parser.parse_args()

    print(processor())
    print("| Shape | Who | Seconds | Peak GB | MFU | Speed | Memory |\n" + "|---" * 7 + "|", flush=True)
    for name in options.shapes:
        shape, rates = SHAPES[name], []
        results: dict[str, list[tuple[float, float]]] = {
            who: [] for who in options.who if who != "recorded" or name in ("smol", "llama")
        }
        with tempfile.TemporaryDirectory() as scratch:
            if options.models:
                link_models(shape, Path(scratch), *options.models)
            for _ in range(options.rounds):
                for who in results:
                    results[who].append(measure(who, name, Path(scratch)))
                    rates.append(matmul_rate(shape.dtype, repeats=20))
                    seconds, peak = results[who][-1]
                    print(
                        f"{name}, {who}: {seconds:.2f} s, {peak:.2f} GB, {rates[-1] / 1e9:.0f} GFLOP/s", file=sys.stderr
                    )
            student, teacher = (open_any(Path(scratch, role)).architecture for role in ("student", "teacher"))
        medians = {who: tuple(map(median, zip(*runs, strict=True))) for who, runs in results.items()}
        (first_seconds, first_peak), rate = next(iter(medians.values())), median(rates)
        for who, (seconds, peak) in medians.items():
            taught = 0 if who == "recorded" else forward_flops(teacher, shape.length)
            flops = (training_flops(student, shape.length) + taught) * shape.length * shape.batch
            cells = [f"{seconds:.3g}", f"{peak:.2f}", f"{flops / rate / seconds:.0%}"]
            cells += [f"{first_seconds / seconds:.2f}×", f"{peak / first_peak:.2f}×"]
            print(f"| `{name}` | {who} | {' | '.join(cells)} |", flush=True)
        print(f"A large product ran at {rate / 1e9:.0f} GFLOP/s.", file=sys.stderr)


if __name__ == "__main__":
    main()
