"""The before and after table."""

import math
import statistics
from pathlib import Path

from nemo_kd.runs.reading import Run, read_run

NO_VALIDATION = "No validation ran. To compare teacher and student, set data.val_path or data.val_fraction."
_HEADER = (
    "",
    "score",
    "loss",
    "perplexity",
    "bits per byte",
    "KL",
    "divergence",
    "top-1 agreement",
    "answer length",
    "cut off",
)


def summary_table(out_dir: Path) -> str:
    """The models' sizes, and the teacher and the student before and after on the held-out data, as aligned text."""
    run = read_run(out_dir)
    rows = summary_rows(run)
    sizes = [aligned(run.size_rows), ""] if run.sizes else []
    return "\n".join([*sizes, *([aligned(rows)] if rows else []), *summary_notes(run)])


def summary_notes(run: Run) -> list[str]:
    """Sentences that say what the table rests on."""
    if not run.val:
        return [NO_VALIDATION, *_server_notes(run), *on_policy_notes(run)]
    step, tokens = run.result_step, run.val.get("val_tokens", {})
    count = f"{tokens[step]:,.0f}" if step in tokens else "the"
    best = f", the best that was kept of {run.last_step:,}" if run.best_step else ""
    after = f" The student after is that of step {step:,}{best}." if step else ""
    kind = "tokens of the training data itself" if run.validates_on_training_data else "held-out tokens"
    which = "Apart from the score, these" if "val_score" in run.val else "These"
    notes = [f"{which} are means over {count} {kind}.{after}" if "val_lm" in run.val else after.strip()]
    if "val_kd_logits" in run.val and not run.trains_on_kl:
        notes.append("The divergence is the one that the run's loss keys define.")
    if run.teachers:
        notes.append("The first rows are over all tokens, each against its own teacher. A named row has one teacher's.")
    return [*notes, *_server_notes(run), *on_policy_notes(run)]


def _server_notes(run: Run) -> list[str]:
    if not (masses := run.train.get("teacher_top_mass")):
        return []
    waited, took = (sum(run.train[name].values()) for name in ("teacher_wait_seconds", "step_seconds"))
    return [
        f"A server gave the teacher's top entries, which held {statistics.fmean(masses.values()):.1%} of its mass. The "
        f"KL takes the rest as one entry, and so is a lower bound. Steps waited {waited:,.0f} s for it, or "
        f"{waited / took:.0%} of their time."
    ]


def on_policy_notes(run: Run) -> list[str]:
    """Sentences that say where the student's own answers took the place of the data's."""
    notes = []
    if steps := run.on_policy_steps:
        last = max(map(max, run.train.values()))
        notes.append(f"Training was on-policy in {len(steps):,} of {last:,} step(s): the student wrote the answers.")
    if "val_answer_length" in run.val:
        notes.append("Validation was on the student's own answers, so the text differs from one step to the next.")
    return notes


def aligned(rows: list[list[str]], labels: int = 1) -> str:
    """The first `labels` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index < labels else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)) for row in rows)


def summary_rows(run: Run) -> list[list[str]]:
    """The header, then a row for each model. Rows and columns that were not measured are left out."""
    if not (steps := run.validated_steps) or not run.val:
        return []

    def student(step: int, suffix: str) -> list[str]:
        own = "" if run.trains_on_kl else "kd_logits"
        keys = ("score", "lm", "bits_per_byte", "kl", own, "top1_agreement", "answer_length", "truncated_share")
        return _cells(*(run.val.get(f"val_{key}{suffix}", {}).get(step) for key in keys))

    rows = []
    validated = (name for name in run.teachers if any(column.endswith(f"/{name}") for column in run.val))
    for label, suffix in {"": "", **{f"{name}: ": f"/{name}" for name in validated}}.items():
        teacher = [run.val.get(f"val_teacher_{key}{suffix}", {}) for key in ("score", "lm", "bits_per_byte")]
        if any(teacher):
            rows.append([f"{label}teacher", *_cells(*(series[max(series)] if series else None for series in teacher))])
        if steps[0] == 0:
            rows.append([f"{label}student before", *student(0, suffix)])
        if steps[-1] > 0:
            rows.append([f"{label}student after", *student(run.result_step, suffix)])
    columns = [column for column in zip(_HEADER, *rows, strict=True) if set(column[1:]) != {"-"}]
    return [list(row) for row in zip(*columns, strict=True)]


def _cells(
    score: float | None,
    loss: float | None,
    bits: float | None = None,
    kl: float | None = None,
    divergence: float | None = None,
    agreement: float | None = None,
    length: float | None = None,
    truncated: float | None = None,
) -> list[str]:
    return [
        "-" if score is None else f"{score:.3f}",
        "-" if loss is None else f"{loss:.3f}",
        "-" if loss is None else _perplexity(loss),
        "-" if bits is None else f"{bits:.3f}",
        "-" if kl is None else f"{kl:.3f}",
        "-" if divergence is None else f"{divergence:.3f}",
        "-" if agreement is None else f"{agreement:.1%}",
        "-" if length is None else f"{length:,.1f}",
        "-" if truncated is None else f"{truncated:.1%}",
    ]


def _perplexity(loss: float) -> str:
    value = math.inf if loss > 700 else math.exp(loss)  # beyond that, exp raises
    return f"{value:,.1f}" if value < 1e6 else f"{value:.2e}"
