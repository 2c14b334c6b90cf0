"""Check loss and gradients in every layout that this machine allows, against a float64 reference."""

import argparse
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

from nemo_kd.cli import command
from nemo_kd.errors import RunError, UserError
from nemo_kd.portable.versions import check_versions
from nemo_kd.verification.cases import CASES, Case


@command
def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="nemo-kd selftest", description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="run the layouts whose name holds this text")
    parser.add_argument("--cpu", action="store_true", help="use gloo on the CPU even if there are GPUs")
    parser.add_argument("--local-layers", action="store_true", help="use torch's layers, not Transformer Engine's")
    options = parser.parse_args(argv)
    cases = [case for case in CASES if options.only.lower() in case.name.lower()]
    if not cases:
        raise UserError(f"--only {options.only} matches none of: {'; '.join(case.name for case in CASES)}.")
    check_versions()

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for tiny models, threads only wait for each other
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    gpus = 0 if options.cpu else torch.cuda.device_count()
    overrides = [f"trainer.accelerator={'gpu' if gpus else 'cpu'}", f"trainer.local_layers={options.local_layers}"]
    logging.getLogger("nemo_kd").setLevel(logging.ERROR)
    print(f"On {f'{gpus} GPU(s) with NCCL' if gpus else 'the CPU with gloo'}, in fp32. Errors are relative.")
    verdicts = []
    for case in cases:
        verdict, detail = ("skip", f"needs {case.ranks} GPUs") if 0 < gpus < case.ranks else _run(case, overrides)
        print(f"{verdict:6}{case.name:40}{detail}", flush=True)
        verdicts.append(verdict)
    print(f"{verdicts.count('ok')} passed, {verdicts.count('FAIL')} failed, {verdicts.count('skip')} skipped.")
    return int("FAIL" in verdicts)


def _run(case: Case, overrides: list[str]) -> tuple[str, str]:
    from nemo_kd.verification.check import check

    folder = Path(tempfile.mkdtemp(prefix="nemo_kd_selftest_"))
    try:
        outcome = check(case, folder, overrides)
    except (RunError, UserError) as error:
        return "FAIL", f"{str(error).strip().splitlines()[-1]} (see {folder})"
    if wrong := outcome.over(case.tolerance):
        worst = max(wrong, key=wrong.__getitem__)
        return (
            "FAIL",
            f"{worst} is off by {wrong[worst]:.1e}, one of {len(wrong)} over {case.tolerance:g} (see {folder})",
        )
    shutil.rmtree(folder)
    kind = "gradients" if case.steps == 1 else "weights"
    return "ok", f"losses {max(outcome.metrics.values()):.1e}, {kind} {max(outcome.weights.values()):.1e}"


if __name__ == "__main__":
    sys.exit(main())
