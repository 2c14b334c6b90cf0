"""`report.html`: one file, with no script and nothing to fetch."""

import statistics
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from nemo_kd.errors import UserError
from nemo_kd.files.atomic import write_text
from nemo_kd.files.text import read_object, visible
from nemo_kd.report import charts
from nemo_kd.report.run import Run, Series, read_run
from nemo_kd.report.samples import last_comparisons
from nemo_kd.report.summary import NO_VALIDATION, on_policy_notes, summary_rows

_PLAN_VERSION = 1
_NOT_DRAWN = {"step_tokens", "consumed_tokens", "step_seconds", "tokens_per_second"}


def write_report(out_dir: Path) -> Path:
    """Write `report.html` from `config.yaml` and `metrics.jsonl`, and any `samples.jsonl` or `pruning.json`."""
    run = read_run(out_dir)
    last_step = max((max(series) for series in (*run.train.values(), *run.val.values())), default=0)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nemo_kd.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["visible"] = visible
    page = environment.get_template("page.html").render(
        name=out_dir.resolve().name,
        run=run,
        summary=summary_rows(run),
        no_validation=NO_VALIDATION,
        on_policy_notes=on_policy_notes(run),
        samples=last_comparisons(out_dir / "samples.jsonl"),
        after_step=max(map(max, run.val.values()), default=0),
        charts=list(_charts(run, last_step)),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        throughput=_throughput(run, last_step),
        plan=_read_plan(out_dir / "pruning.json"),
    )
    path = out_dir / "report.html"
    write_text(path, page.encode(errors="replace").decode())  # a folder's name need not be valid Unicode
    return path


def _charts(run: Run, last_step: int) -> Iterator[charts.Chart]:
    # Each column's title. Columns that are not listed follow under their own names.
    titles = {
        "loss": "Training objective",
        "kd_logits": f"Teacher–student {run.divergence}",
        "lm": "Language-model loss",
        "bits_per_byte": "Bits per byte",
        "aligned_share": "Positions that align with the teacher's",
        "top1_agreement": "Top-1 agreement",
        "kd_hidden": "Hidden-state loss",
        "answer_length": "Answer length, tokens",
        "truncated_share": "Answers cut off",
        "grad_norm": "Gradient norm",
        "lr": "Learning rate",
        "router": "Load-balancing loss",
        "share_of_limit": "Share of the limit",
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
        if series and key not in _NOT_DRAWN and not has_no_pairs:
            percent = key in ("top1_agreement", "aligned_share", "truncated_share", "share_of_limit")
            yield charts.chart(titles.get(key, key), series, last_step, percent=percent)
    if speeds := _speeds(run):
        yield charts.chart("Tokens per second", {"train": speeds}, last_step)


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


def _throughput(run: Run, last_step: int) -> dict[str, str]:
    figures = {"steps": f"{last_step:,}"}
    if consumed := run.train.get("consumed_tokens"):
        figures["tokens"] = charts.number(consumed[max(consumed)])
    if speeds := _speeds(run):
        seconds = [run.train["step_seconds"][step] for step in speeds]
        figures["in training steps"] = str(timedelta(seconds=round(sum(seconds))))
        figures["seconds a step, median"] = f"{statistics.median(seconds):.3g}"
        figures["tokens a second, median"] = charts.number(statistics.median(speeds.values()))
    return figures


def _read_plan(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    if (plan := read_object(path) or {}).get("version") != _PLAN_VERSION:
        raise UserError(f"{path} is not a version {_PLAN_VERSION} record of pruning. Remove it to report without it.")
    return plan
