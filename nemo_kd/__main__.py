"""`nemo-kd NAME ...` runs `python -m nemo_kd.NAME ...`."""

import importlib
import sys

import nemo_kd
from nemo_kd.errors import did_you_mean

COMMANDS = {
    "train": "Distil a teacher into a student. With no arguments, the demo.",
    "prepare": "Download, tokenize, prune and convert ahead of a job.",
    "record": "Store the teacher's predictions, so that it runs only once.",
    "launch": "Run `train` through nemo-run, here or on Slurm.",
    "convert": "Change a checkpoint's format or parallel layout.",
    "prune": "Cut a student from a teacher.",
    "evaluate": "Measure a model's loss, and its distance from a teacher.",
    "compare": "Show runs, or a sweep's jobs, side by side.",
    "generate": "Have a model answer prompts, to train on or to read.",
    "describe": "Show a model's format, architecture and layer names.",
    "selftest": "Qualify this machine: gradients, saving and resuming, in every layout.",
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"nemo_kd.commands.{name}").main(arguments)
    if name == "--version":
        print(nemo_kd.__version__)
    elif name in ("-h", "--help"):
        print("usage: nemo-kd COMMAND [--help] ...\n", *(f"  {n:10}{job}" for n, job in COMMANDS.items()), sep="\n")
    else:
        print(f"error: {name} is not a command.{did_you_mean(name, COMMANDS)} `--help` lists them.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
