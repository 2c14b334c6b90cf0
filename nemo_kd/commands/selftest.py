"""Qualify this machine: loss, gradients, saving and resuming, in fp32 and bf16, against a float64 reference."""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

from nemo_kd.commands.shell import command
from nemo_kd.errors import RunError, UserError
from nemo_kd.portable.versions import check_versions
from nemo_kd.verification.cases import CASES, Case


@command
def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nemo-kd selftest", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="run the cases whose name holds this text")
    parser.add_argument("--cpu", action="store_true", help="use gloo on the CPU even if there are GPUs")
    parser.add_argument("--local-layers", action="store_true", help="use torch's layers, not Transformer Engine's")
    options = parser.parse_args(argv)
    cases = [case for case in CASES if options.only.lower() in case.name.lower()]
    if not cases:
        raise UserError(f"--only {options.only} matches none of: {'; '.join(case.name for case in CASES)}.")

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for tiny models, threads only wait for each other
    import torch
    import transformers

    from nemo_kd.verification.machine import describe_machine

    transformers.logging.set_verbosity_error()
    logging.getLogger("nemo_kd").setLevel(logging.ERROR)
    # A case also passes if a fast path gave way. That warning is the only one of a run that is shown.
    slow_paths, handler = logging.getLogger("nemo_kd.jobs.starting"), logging.StreamHandler(sys.stdout)
    slow_paths.setLevel(logging.WARNING)
    slow_paths.addHandler(handler)
    try:
        check_versions()
        return _run_all(cases, 0 if options.cpu else torch.cuda.device_count(), options.local_layers)
    finally:
        slow_paths.removeHandler(handler)
        print("\nFor a bug report:", *describe_machine(), sep="\n")


def _run_all(cases: list[Case], gpus: int, local_layers: bool) -> int:
    import torch

    print(f"On {f'{gpus} GPU(s) with NCCL' if gpus else 'the CPU with gloo'}. Errors are relative.")
    failed, elsewhere = [], 0
    for case in cases:
        fits = case.ranks <= gpus and (not case.bf16 or torch.cuda.is_bf16_supported(False))
        overrides = [f"trainer.accelerator={'gpu' if fits else 'cpu'}", *["trainer.local_layers=true"] * local_layers]
        passed, detail = _run(case, overrides)
        note = " (on the CPU)" if gpus and not fits else ""
        print(f"{'ok' if passed else 'FAIL':6}{case.name:40}{detail}{note}", flush=True)
        failed += [case.name] * (not passed)
        elsewhere += bool(note)
    print(f"{len(cases) - len(failed)} passed, {len(failed)} failed{': ' + '; '.join(failed) if failed else ''}.")
    if elsewhere:
        print(f"{elsewhere} of them need more or newer GPUs, and checked only the software, on the CPU.")
    return int(bool(failed))


def _run(case: Case, overrides: list[str]) -> tuple[bool, str]:
    from nemo_kd.verification.check import check

    folder = Path(tempfile.mkdtemp(prefix="nemo_kd_selftest_"))
    try:
        outcome = check(case, folder, overrides)
    except (RunError, UserError) as error:
        first, *rest = str(error).strip().splitlines()
        return False, f"{' '.join([first, *rest[-1:]])} (see {folder})"
    if wrong := outcome.wrong():
        name, (worst, limit) = max(wrong.items(), key=lambda item: item[1][0] / item[1][1])
        return False, f"{name} is off by {worst:.1e}, over {limit:.1e}; {len(wrong)} are wrong (see {folder})"
    shutil.rmtree(folder)
    kind = "gradients" if case.steps == 1 else "weights"
    return True, f"losses {max(outcome.metrics.values()):.1e}, {kind} {max(outcome.weights.values()):.1e}"
