"""The progress bar, and the results of each validation."""

import shutil
import sys
from typing import Any

from tqdm import tqdm

from nemo_kd.report.samples import Comparison
from nemo_kd.report.terminal import side_by_side


class Console:
    """Shows the rows of `metrics.jsonl` and the samples as they arrive. In a log file, it draws once a minute."""

    def __init__(self, first_step: int, max_steps: int) -> None:
        interval = 0.1 if sys.stderr.isatty() else 60
        self._bar = tqdm(initial=first_step, total=max_steps, unit="step", mininterval=interval, maxinterval=60)

    def __call__(self, message: dict[str, Any] | list[Comparison]) -> None:
        if isinstance(message, dict):
            self._show_row(message)
        else:
            for comparison in message:
                self._bar.write(side_by_side(comparison, shutil.get_terminal_size().columns), file=sys.stderr)

    def _show_row(self, row: dict[str, Any]) -> None:
        answers = ""
        if "answer_length" in row:
            answers = f", answers of {row['answer_length']:,.1f} tokens, {row['truncated_share']:.0%} cut off"
        if row["split"] == "train":
            speed = f"{row['tokens_per_second']:,.0f} tokens/s, {row['share_of_limit']:.0%} of the limit"
            self._bar.set_postfix_str(f"loss {row['loss']:.4f}{answers}, {speed}", refresh=False)
            self._bar.update()
        else:
            terms = ", ".join(f"{name} {value:.4f}" for name, value in row.items() if name.startswith("val_"))
            self._bar.write(f"Step {row['step']}: {terms}{answers}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
