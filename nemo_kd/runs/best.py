"""Which step `export.step=best` means."""

from collections.abc import Collection

from nemo_kd.report.run import read_rows
from nemo_kd.runs.folder import RunFolder


def best_step(folder: RunFolder, among: Collection[int] | None = None) -> int | None:
    """The trained step with the lowest `val_kl`, or `val_lm` where there is none. Of equals, the earliest."""
    rows = read_rows(folder.metrics)["val"] if folder.metrics.exists() else {}
    rows = {step: row for step, row in rows.items() if step and (among is None or step in among)}
    if not rows:
        return None
    latest = rows[max(rows)]
    measure = "val_kl" if "val_kl" in latest else "val_lm"
    scores = {
        step: row[measure]
        for step, row in sorted(rows.items())
        # A resumed run may validate on other data. The student's own answers differ in length anyway.
        if measure in row and (row.get("val_tokens") == latest.get("val_tokens") or "answer_length" in row)
    }
    return min(scores, key=scores.__getitem__, default=None)
