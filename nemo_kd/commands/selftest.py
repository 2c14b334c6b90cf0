"""Qualify this machine: loss, gradients, saving and resuming against a float64 reference, and speed and memory."""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

from nemo_kd.commands.shell import command
from nemo_kd.errors import UserError
from nemo_kd.verification.cases import CASES

_SHORT_RUN = "speed and memory"


@command
def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nemo-kd selftest", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="run the cases whose name holds this text")
    parser.add_argument("--cpu", action="store_true", help="use gloo on the CPU even if there are GPUs")
    parser.add_argument("--local-layers", action="store_true", help="use torch's layers, not Transformer Engine's")
    options = parser.parse_args(argv)
    cases = [case for case in CASES if options.only.lower() in case.name.lower()]
    has_short_run = options.only.lower() in _SHORT_RUN
    if not cases and not has_short_run:
        names = [_SHORT_RUN, *(case.name for case in CASES)]
        raise UserError(f"--only {options.only} matches none of: {'; '.join(names)}.")

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for tiny models, threads only wait for each other
    import torch

    from nemo_kd.verification.selftest import selftest_into

    logging.getLogger("nemo_kd").setLevel(logging.ERROR)
    with selftest_into(_new_file(), 0 if options.cpu else torch.cuda.device_count(), options.local_layers) as selftest:
        if has_short_run:
            selftest.measure(_SHORT_RUN)
        for case in cases:
            selftest.check(case)
        return selftest.conclude()


def _new_file() -> Path:
    """A container's working folder may be read-only."""
    folder = Path.cwd() if os.access(".", os.W_OK) else None
    handle, name = tempfile.mkstemp(".json", time.strftime("nemo_kd_selftest_%Y-%m-%d_"), folder)
    os.close(handle)
    return Path(name)
