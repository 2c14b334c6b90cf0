"""A run's `report.html`."""

import math
import statistics
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from nemo_kd.config.overrides import as_text
from nemo_kd.errors import UserError
from nemo_kd.files.privacy import EVERYONE
from nemo_kd.files.text import read_object
from nemo_kd.report import charts
from nemo_kd.report.html import write_page
from nemo_kd.report.summary import summary_notes, summary_rows
from nemo_kd.report.verdict import verdict_of
from nemo_kd.runs.reading import Run, Series, read_run
from nemo_kd.runs.samples import last_comparisons

_PLAN_VERSION = 1
_NOT_DRAWN = {"step_tokens", "consumed_tokens", "step_seconds", "tokens_per_second", "share_of_limit", "tokens"}


def write_report(out_dir: Path, mode: int = EVERYONE) -> Path:
    """Write `report.html` from `config.yaml` and `metrics.jsonl`, and any `samples.jsonl` or `pruning.json`."""
    run, folder = read_run(out_dir), out_dir.resolve()
    return write_page(
        out_dir / "report.html",
        "report.html",
        mode,
        name=f"{folder.parent.name}/{folder.name}" if folder.name.isdecimal() else folder.name,  # a sweep's job
        run=run,
        settings={key: as_text(value) for key, value in run.changed_settings.items()},
        verdict=verdict_of(run, out_dir),
        summary=summary_rows(run),
        notes=summary_notes(run),
        samples=last_comparisons(out_dir / "samples.jsonl"),
        charts=list(_charts(run)),
        throughput=_throughput(run),
        plan=_read_plan(out_dir / "pruning.json"),
    )


def _charts(run: Run) -> Iterator[charts.Chart]:
    # Each column's title. Columns that are not listed follow under their own names.
    titles = {
        "score": "Score",
        "loss": "Training objective",
        "kd_logits": "Teacher–student KL" if run.trains_on_kl else "Teacher–student divergence",
        "kl": "Teacher–student KL",
        "lm": "Language-model loss",
        "bits_per_byte": "Bits per byte",
        "aligned_share": "Positions that align with the teacher's",
        "top1_agreement": "Top-1 agreement",
        "kd_hidden": "Hidden-state loss",
        "answer_length": "Answer length, tokens",
        "truncated_share": "Answers cut off",
        "grad_norm": "Gradient norm",
        "lr": "Learning rate",
        "teacher_top_mass": "Teacher's mass in the server's entries",
        "teacher_wait_seconds": "Waiting for the server, seconds",
        "router": "Load-balancing loss",
        "peak_memory_gb": "Peak memory, GB",
    }
    others = [*run.train, *(key.removeprefix("val_") for key in run.val if not key.startswith("val_teacher_"))]
    for key in dict.fromkeys([*titles, *others]):
        lines = {
            **_training_lines(run, key),
            "held-out": run.val.get(f"val_{key}"),
            "teacher": run.val.get(f"val_teacher_{key}"),
        }
        series = {label: values for label, values in lines.items() if values}
        has_no_pairs = key == "kd_hidden" and not any(any(values.values()) for values in series.values())
        if (
            series
            and key not in _NOT_DRAWN
            and key.partition("/")[2] not in run.teachers
            and not has_no_pairs
            and not _repeats_another(run, key)
        ):
            percent = key in ("top1_agreement", "aligned_share", "truncated_share", "teacher_top_mass")
            yield charts.chart(titles.get(key, key), series, run.last_step, percent=percent)
    for key in ("score", "kl", "top1_agreement"):
        if series := {name: curve for name in run.teachers if (curve := run.val.get(f"val_{key}/{name}"))}:
            yield charts.chart(f"{titles[key]}, by teacher", series, run.last_step, percent=key == "top1_agreement")
    if speeds := _speeds(run):
        yield charts.chart("Tokens per second", {"train": speeds}, run.last_step)


def _repeats_another(run: Run, key: str) -> bool:
    if key != "loss":
        return key == "kl" and run.trains_on_kl
    terms = (run.train.get(term, {}) for term in ("kd_logits", "lm"))
    return any(
        all(
            math.isclose(value, term.get(step, math.nan), rel_tol=1e-5)
            for step, value in run.train.get(key, {}).items()
        )
        for term in terms
    )


def _training_lines(run: Run, key: str) -> dict[str, Series]:
    """Losses on the data's answers and on the student's own differ in size, so one line would zigzag."""
    series = run.train.get(key, {})
    apart = run.on_policy_steps if key in ("loss", "kd_logits", "kd_hidden", "answer_length", "truncated_share") else ()
    return {
        "train": {step: value for step, value in series.items() if step not in apart},
        "on-policy": {step: value for step, value in series.items() if step in apart},
    }


def _speeds(run: Run) -> Series:
    tokens, seconds = run.train.get("step_tokens", {}), run.train.get("step_seconds", {})
    return {step: count / seconds[step] for step, count in tokens.items() if seconds.get(step, 0) > 0}


def _throughput(run: Run) -> dict[str, str]:
    figures = {"steps": f"{run.last_step:,}"}
    if consumed := run.train.get("consumed_tokens"):
        figures["tokens"] = charts.number(consumed[max(consumed)])
    if speeds := _speeds(run):
        seconds = [run.train["step_seconds"][step] for step in speeds]
        figures["in training steps"] = str(timedelta(seconds=round(sum(seconds))))
        figures["seconds a step, median"] = f"{statistics.median(seconds):.3g}"
        figures["tokens a second, median"] = charts.number(statistics.median(speeds.values()))
    if shares := run.train.get("share_of_limit"):
        figures["MFU, median"] = f"{statistics.median(shares.values()):.0%}"
    return figures


def _read_plan(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    if (plan := read_object(path) or {}).get("version") != _PLAN_VERSION:
        raise UserError(f"{path} is not a version {_PLAN_VERSION} record of pruning. Remove it to report without it.")
    return plan
