"""Running cases one after another, with a line on the screen and an entry in the findings for each."""

import contextlib
import logging
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nemo_kd.errors import RunError, UserError
from nemo_kd.files.atomic import write_text
from nemo_kd.portable.versions import check_versions
from nemo_kd.verification.cases import Case
from nemo_kd.verification.findings import Findings, failure, public
from nemo_kd.verification.machine import describe_machine

_CaseResult = tuple[bool, str, dict[str, Any]]  # whether it passed, in words, and for the findings


@contextlib.contextmanager
def selftest_into(file: Path, gpus: int, local_layers: bool) -> Iterator["Selftest"]:
    """However it ends, `file` holds what was found until then."""
    selftest = Selftest(file, gpus, local_layers)
    # A case also passes if a fast path gave way. That warning is the only one of a run that is shown.
    slow_paths = logging.getLogger("nemo_kd.jobs.starting")
    slow_paths.setLevel(logging.WARNING)
    slow_paths.addFilter(selftest.note_slow_path)
    try:
        check_versions()
        print(f"On {f'{gpus} GPU(s) with NCCL' if gpus else 'the CPU with gloo'}. Errors are relative.")
        print(f"The findings go to {file}")
        yield selftest
    except BaseException as error:
        selftest.findings.ended_by = failure(_text_of(error))
        raise
    finally:
        slow_paths.removeFilter(selftest.note_slow_path)
        selftest.save()
        print("", *(f"{name}: {fact}" for name, fact in selftest.findings.machine.items()), sep="\n")
        print(f"For a bug report, attach {file}. It holds no path or secret.")


@dataclass
class Selftest:
    file: Path
    gpus: int
    local_layers: bool
    findings: Findings = field(default_factory=lambda: Findings(describe_machine()))

    def check(self, case: Case) -> None:
        from nemo_kd.verification.check import check

        def run(folder: Path, keys: list[str]) -> _CaseResult:
            outcome, kind = check(case, folder, keys), "gradients" if case.steps == 1 else "weights"
            errors = {"losses": max(outcome.metrics.values()), kind: max(outcome.weights.values())}
            if wrong := outcome.wrong():
                name, (worst, limit) = max(wrong.items(), key=lambda item: item[1][0] / item[1][1])
                text = f"{name} is off by {worst:.1e}, over {limit:.1e}; {len(wrong)} are wrong"
                return False, text, errors | {"error": text}
            return True, ", ".join(f"{name} {error:.1e}" for name, error in errors.items()), errors

        self._run(case.name, case.ranks <= self.gpus and (not case.bf16 or torch.cuda.is_bf16_supported(False)), run)

    def measure(self, name: str) -> None:
        from nemo_kd.verification.trial import measure, shape_for

        def run(folder: Path, keys: list[str]) -> _CaseResult:
            found = measure(shape := shape_for(on_gpu=bool(self.gpus)), folder, keys)
            text = f"MFU {found.mfu:.0%}; {found.planned_gb:.2f} GB planned, and {found.peak_gb:.2f} at the peak"
            return True, text + " with the libraries" * (not self.gpus), found._asdict() | {"shape": shape._asdict()}

        self._run(name, bool(self.gpus), run)

    def conclude(self) -> int:
        """The exit status."""
        cases = self.findings.cases
        failed = [case["name"] for case in cases if not case["passed"]]
        print(f"{len(cases) - len(failed)} passed, {len(failed)} failed{': ' + '; '.join(failed) if failed else ''}.")
        if self.gpus and (elsewhere := sum(case["device"] == "cpu" for case in cases)):
            print(f"{elsewhere} of them need more or newer GPUs, and checked only the software, on the CPU.")
        return int(bool(failed))

    def note_slow_path(self, record: logging.LogRecord) -> bool:
        if (text := public(record.getMessage())) not in self.findings.slow_paths:
            self.findings.slow_paths.append(text)
        return False

    def save(self) -> None:
        write_text(self.file, self.findings.as_json())

    def _run(self, name: str, on_gpu: bool, run: Callable[[Path, list[str]], _CaseResult]) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        device, folder = "gpu" if on_gpu else "cpu", Path(tempfile.mkdtemp(prefix="nemo_kd_selftest_"))
        keys = [f"trainer.accelerator={device}", *["trainer.local_layers=true"] * self.local_layers]
        self.findings.cases.append(entry := {"name": name, "device": device, "passed": False, "error": "unfinished"})
        self.save()  # the job may be killed, at its time limit or for its memory
        known = len(self.findings.slow_paths)
        try:
            passed, text, details = run(folder, keys)
        except Exception as error:
            first, *rest = _text_of(error).strip().splitlines()
            passed, text, details = False, " ".join([first, *rest[-1:]]), failure(_text_of(error))
        if passed:
            shutil.rmtree(folder)
        notes = f" (see {folder})" * (not passed) + " (on the CPU)" * bool(self.gpus and not on_gpu)
        print(f"{'ok' if passed else 'FAIL':6}{name:40}{text}{notes}", *self.findings.slow_paths[known:], sep="\n")
        del entry["error"]
        entry.update(details, passed=passed)


def _text_of(error: BaseException) -> str:
    return str(error) if isinstance(error, RunError | UserError) else "".join(traceback.format_exception(error))
