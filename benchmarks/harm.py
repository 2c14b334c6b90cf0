"""Harms a tiny run at random moments, and counts how often the same command ends with the unbroken run's weights."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the harms are those of the tests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from tests.runs.harm import Trials
    from tests.training_runs import tiny_job

    tried, exact, damaged = Counter[str](), Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(tiny_job(Path(scratch)), scratch)
        for seed in range(options.first_seed, options.first_seed + options.trials):
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
                done, actual, expected = trials.run(seed)
            print(f"{seed}: {done}", file=sys.stderr)
            harm = "signal" if done.startswith("SIG") else done.split()[0].rstrip(",")
            tried[harm] += 1
            exact[harm] += actual.keys() == expected.keys() and all(actual[key].equal(expected[key]) for key in actual)
            damaged[harm] += "is kept as" in said.getvalue() or "is damaged" in said.getvalue()
    print("| Harm | Trials | Damage reported | Equal bit for bit |\n|---|---|---|---|")
    for harm, count in tried.items():
        print(f"| {harm} | {count} | {damaged[harm]} | {exact[harm]} |")


if __name__ == "__main__":
    main()
