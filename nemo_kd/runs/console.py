"""The progress bar."""

import sys
from typing import Any

from tqdm import tqdm


class Console:
    """Shows the rows of `metrics.jsonl` as they arrive. In a log file, it draws once a minute."""

    def __init__(self, first_step: int, max_steps: int) -> None:
        interval = 0.1 if sys.stderr.isatty() else 60
        self._bar = tqdm(initial=first_step, total=max_steps, unit="step", mininterval=interval, maxinterval=60)

    def __call__(self, row: dict[str, Any]) -> None:
        if row["split"] == "train":
            speed = f"{row['tokens_per_second']:,.0f} tokens/s, {row['share_of_limit']:.0%} of the limit"
            self._bar.set_postfix_str(f"loss {row['loss']:.4f}, {speed}", refresh=False)
            self._bar.update()
        else:
            terms = ", ".join(f"{name} {value:.4f}" for name, value in row.items() if name.startswith("val_"))
            self._bar.write(f"Step {row['step']}: {terms}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
