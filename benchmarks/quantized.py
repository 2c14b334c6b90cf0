"""How much of the KL that INT4 weights cost SmolLM2-135M a short distillation from the original wins back."""

import argparse
import tempfile
import time
from pathlib import Path

from commands import LENGTH, MODEL, call, metrics, split_corpus

from nemo_kd import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows, held_out = split_corpus(options.corpus, 4 * options.steps, Path(scratch))
        started = time.perf_counter()
        call(
            train,
            *(f"teacher.path={MODEL}", f"student.path={MODEL}", "student.quantize=int4", f"out_dir={scratch}/run"),
            *(f"data.path={rows}", f"data.val_path={held_out}", f"data.seq_length={LENGTH}"),
            *("data.micro_batch_size=4", "data.global_batch_size=4", "student.calibration_sequences=1"),
            *(f"trainer.max_steps={options.steps}", f"optim.lr={options.lr}"),
        )
        before, *_, after = (row["val_kd_logits"] for row in metrics(Path(scratch, "run"), "val"))
    minutes = (time.perf_counter() - started) / 60
    print(f"Held-out KL {before:.3f} to {after:.3f}: {1 - after / before:.0%} won back in {minutes:.1f} minutes.")


if __name__ == "__main__":
    main()
