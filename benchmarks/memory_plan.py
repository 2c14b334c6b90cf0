"""What `dry_run=true` estimates, beside how much a rank grows over one that trains a model of no size."""

import argparse
import tempfile
from pathlib import Path

from commands import call, metrics
from shapes import SHAPES, Workload, write_inputs

from nemo_kd import train


def measure(shape: Workload, *more: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        keys = [*write_inputs(shape, Path(scratch)), f"out_dir={scratch}/run", *more]
        plan = call(train, *keys, "dry_run=true").splitlines()
        call(train, *keys)
        header = next(index for index, line in enumerate(plan) if line.endswith("total"))
        return float(plan[header + 1].split()[-1]), metrics(Path(scratch, "run"), "train")[-1]["peak_memory_gb"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["long", "smol"])
    parser.add_argument("keys", nargs="*", help="further keys, such as student.lora.rank=16")
    options = parser.parse_args()
    _, libraries = measure(Workload(8, 1, (1, 8, 8, 1, 1), (1, 8, 8, 1, 1)))
    print("| Shape | Estimated GB | Measured growth | Error |\n|---|---|---|---|")
    for name in options.shapes:
        estimate, peak = measure(SHAPES[name], *options.keys)
        print(
            f"| `{name}` | {estimate:.2f} | {peak - libraries:.2f} | {estimate / (peak - libraries) - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
