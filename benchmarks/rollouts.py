"""A whole on-policy step beside TRL's, on the same 16 prompts. Needs the `benchmarks` extra."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from commands import MODEL, metrics
from machine import processor
from questions import uneven_prompts, write_rows
from step import watch

PROMPTS, NEW_TOKENS, STEPS = 16, 64, 3


def step(who: str, keys: list[str], folder: Path) -> dict[str, Any]:
    """The best of the steps after the first."""
    log = folder / "log"
    if who == "TRL":
        arguments = [str(folder / "prompts.jsonl"), str(NEW_TOKENS), str(STEPS)]
        peak = watch([str(Path(__file__).with_name("gkd.py")), *arguments], log)
        rows = json.loads(log.read_text().splitlines()[-1])
    else:
        shutil.rmtree(folder / "run", ignore_errors=True)
        peak = watch(["-m", "nemo_kd.train", *keys, f"out_dir={folder / 'run'}"], log)
        rows = metrics(folder / "run", "train")
    best = min(rows[1:], key=lambda row: row["step_seconds"])
    return best | {"peak_memory_gb": max(peak, rows[-1]["peak_memory_gb"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [{"input_ids": ids, "labels": [-100] * len(ids)} for ids in uneven_prompts(PROMPTS)]
        keys = [f"data.path={write_rows(Path(scratch, 'prompts.jsonl'), rows)}", "data.seq_length=192", "optim.lr=1e-5"]
        keys += [f"student.path={MODEL}", f"teacher.path={MODEL}-Instruct", f"data.global_batch_size={PROMPTS}"]
        keys += [f"data.micro_batch_size={PROMPTS if torch.cuda.is_available() else 4}", f"trainer.max_steps={STEPS}"]
        keys += ["on_policy.fraction=1", f"on_policy.max_new_tokens={NEW_TOKENS}", "loss=reverse_kl"]
        keys += ["data.val_fraction=0"]
        rounds = [{who: step(who, keys, Path(scratch)) for who in ("TRL", "Ours")} for _ in range(options.rounds)]
    print(f"{processor()}\n| Who | Seconds | Tokens in an answer | Peak GB | Speed |\n" + "|---" * 5 + "|")
    for who in rounds[0]:
        names = ("step_seconds", "answer_length", "peak_memory_gb")
        cells = [f"{median(each[who][name] for each in rounds):.1f}" for name in names]
        speed = median(each["TRL"]["step_seconds"] / each[who]["step_seconds"] for each in rounds)
        print(f"| {who} | {' | '.join(cells)} | {speed:.2f}× |")


if __name__ == "__main__":
    main()
