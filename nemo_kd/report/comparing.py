"""Several runs, as one table and one page."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_kd.config.overrides import as_printed, as_text
from nemo_kd.config.teachers import as_only_teacher
from nemo_kd.errors import UserError, listed, refuse
from nemo_kd.files.privacy import allowed_mode
from nemo_kd.files.text import visible
from nemo_kd.report import charts
from nemo_kd.report.html import is_free_or_ours, write_page
from nemo_kd.report.summary import aligned
from nemo_kd.runs.reading import PLACES, Run, read_run

log = logging.getLogger(__name__)
PAGE = "compare.html"
_RESULTS = {
    "val_score": "{:.3f}",
    "val_kl": "{:.4f}",
    "val_lm": "{:.4f}",
    "val_bits_per_byte": "{:.4f}",
    "val_top1_agreement": "{:.1%}",
    "val_tokens": "{:,.0f}",
}
_CURVES = {
    "val_score": "Held-out score",
    "val_kl": "Held-out KL from the teacher",
    "val_lm": "Held-out language-model loss",
    "val_bits_per_byte": "Held-out bits per byte",
    "val_top1_agreement": "Held-out top-1 agreement",
    "loss": "Training objective, each run's own",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
}
_DECIDE_THE_MEASURE = ("teacher.logits", "teacher.system_prompt", "teacher.real_quant_cfg")
_NAME_THE_CONTENTS = ("teacher.path", "data.path", "data.val_path", "data.val_fraction", "data.seq_length")
_CONTENTS = {
    "teacher": "These runs had different teachers",
    "validation": "These runs were validated on different tokens",
}


def free_page(folder: Path) -> Path:
    """`PAGE`, under another name if a file of the user's has that."""
    names = itertools.chain([PAGE], (f"compare_{number}.html" for number in itertools.count(2)))
    return next(filter(is_free_or_ours, map(folder.joinpath, names)))


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each path is a run, or a folder of runs."""
    found, problems = [], []
    for path in paths:
        inner = [each for each in path.glob("[!.]*") if each.is_dir()] if not _is_run(path) else [path]
        runs = sorted(filter(_is_run, inner), key=lambda run: (len(run.name), run.name))
        if not runs:
            cause = "holds no run that has started" if path.is_dir() else "is not a folder"
            problems.append(f"{path} {cause}. Name a run's or a sweep's out_dir.")
        elif others := sorted(each.name for each in inner if each not in runs):
            log.warning("In %s, no run has started in %s.", path, listed(others))
        found += runs
    refuse(problems)
    return list({run.resolve(): run for run in found}.values())


def _is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and (folder / "metrics.jsonl").is_file()


@dataclass(frozen=True)
class _Entry:
    name: str
    folder: Path
    run: Run

    @property
    def results(self) -> dict[str, float]:
        step = self.run.result_step
        return {name: series[step] for name, series in self.run.val.items() if step in series}

    @property
    def rank(self) -> tuple[float, ...]:
        losses = (self.results.get(name, math.inf) for name in ("val_kl", "val_lm"))
        return -self.results.get("val_score", -math.inf), *losses


class Runs:
    """By `val_score`, then by `val_kl`."""

    def __init__(self, folders: Sequence[Path]) -> None:
        paths = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100  a link keeps its name
        self._root = Path(os.path.commonpath([path.parent for path in paths]))
        entries = [_Entry(str(path.relative_to(self._root)), path, read_run(path)) for path in paths]
        self._entries = sorted(entries, key=lambda entry: entry.rank)
        settings = [entry.run.settings for entry in entries]
        keys = dict.fromkeys(key for each in settings for key in each if key not in PLACES)
        self._keys = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]

    def table(self) -> str:
        rows = [[visible(cell) for cell in row] for row in self._rows(as_printed)]
        return "\n".join([aligned(rows, labels=1 + len(self._keys)), *self._notes()])

    def as_json(self) -> dict[str, Any]:
        runs = [
            {
                "out_dir": str(entry.folder),
                "settings": {key: entry.run.settings.get(key) for key in self._keys},
                "step": entry.run.result_step,
                "metrics": entry.results,
            }
            for entry in self._entries
        ]
        return {"version": 1, "runs": runs, "notes": list(self._notes())}

    def write_page(self, file: Path) -> Path:
        values = {"rows": self._rows(), "labels": 1 + len(self._keys), "notes": list(self._notes())}
        if not is_free_or_ours(file):
            raise UserError(f"{file} exists, and is no page of nemo_kd's. Name another with --out.")
        try:
            mode = allowed_mode([entry.folder / "config.yaml" for entry in self._entries], file)  # it shows settings
            return write_page(file, "compare.html", mode, name=self._root.name, charts=list(self._charts()), **values)
        except OSError as error:
            raise UserError(f"{file} can't be written: {error.strerror}. Name another with --out.") from error

    def _rows(self, shown: Callable[[str, Any], Any] = lambda _, value: value) -> list[list[str]]:
        measured = [name for name in _RESULTS if any(name in entry.results for entry in self._entries)]
        rows = [["run", *self._keys, "step", *measured]]
        for entry in self._entries:
            settings, results = entry.run.settings, entry.results
            figures = [_RESULTS[name].format(results[name]) if name in results else "-" for name in measured]
            differing = [as_text(shown(key, settings.get(key))) for key in self._keys]
            rows.append([entry.name, *differing, f"{entry.run.result_step:,}", *figures])
        return rows

    def _notes(self) -> Iterator[str]:
        counts = {entry.results.get("val_tokens") for entry in self._entries} - {None}
        if any("val_answer_length" in entry.results for entry in self._entries):
            yield "Runs on prompts alone are validated on their own answers, so their figures rest on different text."
        elif differences := list(self._differences(len(counts) > 1)):
            yield f"{differences[0]}, so their figures may not measure the same thing."
        if len({entry.run.scored.get("by") for entry in self._entries} - {None}) > 1:
            yield "These runs were scored on different prompts or in different ways, so their scores can't be compared."
        if behind := [entry.name for entry in self._entries if not entry.run.is_exported]:
            yield f"These runs have not finished, and show their latest validation: {visible(listed(behind))}."

    def _differences(self, has_other_counts: bool) -> Iterator[str]:
        """Inputs are compared by their content, as a path may come to hold another."""
        for name, words in _CONTENTS.items():
            known = {entry.run.contents[name] for entry in self._entries if name in entry.run.contents}
            if len(known) > 1 or (name == "validation" and has_other_counts):
                yield words
        is_known = all(entry.run.contents for entry in self._entries)
        deciding = _DECIDE_THE_MEASURE if is_known else (*_DECIDE_THE_MEASURE, *_NAME_THE_CONTENTS)
        if keys := [key for key in self._keys if as_only_teacher(key) in deciding]:
            yield f"These runs differ in {listed(keys)}"

    def _charts(self) -> Iterator[charts.Chart]:
        last_step = max(entry.run.last_step for entry in self._entries)
        for key, title in _CURVES.items():
            curves = {entry.name: (entry.run.train | entry.run.val).get(key) for entry in self._entries}
            if series := {name: curve for name, curve in curves.items() if curve}:
                yield charts.chart(title, series, last_step, percent=key == "val_top1_agreement")
