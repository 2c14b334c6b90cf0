"""The before and after table."""

import math
from pathlib import Path

from nemo_kd.report.run import Run, read_run

NO_VALIDATION = "No validation ran. To compare teacher and student, set data.val_path or data.val_fraction."


def summary_table(out_dir: Path) -> str:
    """The models' sizes, and the teacher and the student before and after on the held-out data, as aligned text."""
    run = read_run(out_dir)
    rows = summary_rows(run)
    sizes = [aligned(run.size_rows), ""] if run.sizes else []
    return "\n".join([*sizes, aligned(rows) if rows else NO_VALIDATION, *on_policy_notes(run)])


def on_policy_notes(run: Run) -> list[str]:
    """Sentences that say where the student's own answers took the place of the data's."""
    notes = []
    if steps := run.on_policy_steps:
        last = max(map(max, run.train.values()))
        notes.append(f"Training was on-policy in {len(steps):,} of {last:,} step(s): the student wrote the answers.")
    if "val_answer_length" in run.val:
        notes.append("Validation was on the student's own answers, so the text differs from one step to the next.")
    return notes


def aligned(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows)


def summary_rows(run: Run) -> list[list[str]]:
    """The header, then a row for each model. Rows and columns that were not measured are left out."""
    steps = sorted({step for series in run.val.values() for step in series})
    if not steps:
        return []

    def student(step: int) -> list[str]:
        keys = ("lm", "bits_per_byte", "kd_logits", "top1_agreement", "answer_length", "truncated_share")
        return _cells(*(run.val.get(f"val_{key}", {}).get(step) for key in keys))

    rows = []
    teacher = [run.val.get(f"val_teacher_{key}", {}) for key in ("lm", "bits_per_byte")]
    if any(teacher):
        rows.append(["teacher", *_cells(*(series[max(series)] if series else None for series in teacher))])
    if steps[0] == 0:
        rows.append(["student before", *student(0)])
    if steps[-1] > 0:
        rows.append(["student after", *student(steps[-1])])
    header = ["", "loss", "perplexity", "bits per byte", run.divergence, "top-1 agreement", "answer length", "cut off"]
    columns = [column for column in zip(header, *rows, strict=True) if set(column[1:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]


def _cells(
    loss: float | None,
    bits: float | None = None,
    distance: float | None = None,
    agreement: float | None = None,
    length: float | None = None,
    truncated: float | None = None,
) -> list[str]:
    return [
        "-" if loss is None else f"{loss:.3f}",
        "-" if loss is None else _perplexity(loss),
        "-" if bits is None else f"{bits:.3f}",
        "-" if distance is None else f"{distance:.3f}",
        "-" if agreement is None else f"{agreement:.1%}",
        "-" if length is None else f"{length:,.1f}",
        "-" if truncated is None else f"{truncated:.1%}",
    ]


def _perplexity(loss: float) -> str:
    value = math.inf if loss > 700 else math.exp(loss)  # beyond that, exp raises
    return f"{value:,.1f}" if value < 1e6 else f"{value:.2e}"
