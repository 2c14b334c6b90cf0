"""Reading what a run wrote: its config, its metrics, and both models' sizes."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_kd.config.keys import flattened
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.training import TORCH_NAMES
from nemo_kd.errors import UserError
from nemo_kd.files.text import read_object, read_text, read_yaml
from nemo_kd.runs import migrate

Sizes = dict[str, dict[str, Any]]
"""By role: `parameters`, `flops` and the `dtype` of the stored weights, as torch names it."""

_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}
_SHORT_NAMES = {long: short for short, long in TORCH_NAMES.items()}
Series = dict[int, float]  # by step, in order
PLACES = ("out_dir", "cache_dir")  # settings that tell nothing about a run
_DEFAULTS = flattened(RunConfig().model_dump(mode="json", by_alias=True))


def size_rows(sizes: Sizes, export_dtype: str | None) -> list[list[str]]:
    """The header, a row for each model, and the student's share of the teacher. Both count in the export's type."""
    rows, figures = [["", "parameters", "file size", "FLOPs a token"]], []
    for role, size in sizes.items():
        dtype = TORCH_NAMES[export_dtype] if export_dtype else sizes["student"]["dtype"]
        figures.append((size["parameters"], size["parameters"] * _BYTES[dtype], size["flops"]))
        parameters, stored, flops = figures[-1]
        file = f"{_scaled(stored, ' kB', ' MB', ' GB', ' TB')} in {_SHORT_NAMES.get(dtype, dtype)}"
        rows.append([role, _scaled(parameters, *"kMBT"), file, _scaled(flops, " k", " M", " G", " T")])
    if "teacher" in sizes:
        rows.append(["student / teacher", *(f"{ours / theirs:.0%}" for theirs, ours in zip(*figures, strict=True))])
    return rows if figures else []


def _scaled(value: float, *units: str) -> str:
    """To three digits, in thousands, millions and so on."""
    power = max((power for power in range(len(units)) if value >= 999.5 * 1000**power), default=0)
    return f"{value / 1000 ** (power + 1):.3g}{units[power]}"


@dataclass(frozen=True)
class Run:
    config_text: str
    config: Any
    train: dict[str, Series]  # by column
    val: dict[str, Series]
    validated_steps: list[int]  # also those with no figures
    sizes: Sizes = field(default_factory=dict)
    best_step: int | None = None  # under `export.step=best`, once it is chosen
    exported_step: int | None = None
    contents: dict[str, str | None] = field(default_factory=dict)  # fingerprints of its teacher and validation data
    validates_on_training_data: bool = False
    training_sequences: int | None = None
    scored: dict[str, Any] = field(default_factory=dict)  # as `_scored` of `jobs/train` notes it

    @property
    def last_step(self) -> int:
        return max((max(series) for series in (*self.train.values(), *self.val.values())), default=0)

    @property
    def result_step(self) -> int:
        """That of the student which the run gives, or has so far."""
        return self.best_step or max(self.validated_steps, default=self.last_step)

    @property
    def is_exported(self) -> bool:
        return self.exported_step == (self.best_step or self.last_step)

    @property
    def settings(self) -> dict[str, Any]:
        """By dotted key. One that is newer than the run had its default."""
        given = migrate.config_values(flattened(self.config))
        return {key: value for key, value in (_DEFAULTS | given).items() if value != {}}

    @property
    def changed_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if value != _DEFAULTS.get(key) and key not in PLACES}

    @property
    def size_rows(self) -> list[list[str]]:
        return size_rows(self.sizes, self.setting("export.dtype"))

    def setting(self, key: str) -> Any:
        """The value of a dotted key, or None."""
        value = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    @property
    def teachers(self) -> list[str]:
        """The names of several."""
        named = self.setting("teachers")
        return sorted(name for name in map(str, named or ()) if re.fullmatch(r"[\w-]+", name))

    @property
    def on_policy_steps(self) -> Collection[int]:
        """Taken from the rows, as a run may end before `on_policy.start_step`, or resume with other settings."""
        return self.train.get("answer_length", {}).keys()

    @property
    def trains_on_kl(self) -> bool:
        """Whether `kd_logits` is the plain KL from the teacher."""
        unset = dict.fromkeys(["top_k", "top_p", "layers", "target", "_target_"])
        plain = {"name": "forward_kl", "temperature": 1, **unset}
        is_plain = all(self.setting(f"loss.{key}") in (None, value) for key, value in plain.items())
        return is_plain and not any(key.endswith(".cross_tokenizer") and on for key, on in self.settings.items())


def read_run(out_dir: Path) -> Run:
    config, rows = out_dir / "config.yaml", read_rows(out_dir / "metrics.jsonl")
    val = {val_name(name): series for name, series in _columns(rows["val"]).items()}
    state = read_object(out_dir / "run.json") or {}
    names = (
        "sizes",
        "best_step",
        "exported_step",
        "contents",
        "validates_on_training_data",
        "training_sequences",
        "scored",
    )
    noted = {name: state[name] for name in names if name in state}
    noted["contents"] = noted.get("contents") or migrate.contents(out_dir)
    if after := noted.get("scored", {}).get("after"):  # earlier scores measured something else
        for name in (name for name in val if name.partition("/")[0] in ("val_score", "val_teacher_score")):
            val[name] = {step: value for step, value in val[name].items() if step > after}
    val = {name: series for name, series in val.items() if series}
    run = Run(read_text(config), read_yaml(config), _columns(rows["train"]), val, sorted(rows["val"]), **noted)
    if run.trains_on_kl:
        migrate.add_val_kl(val)
    return run


def val_name(name: str) -> str:
    """Training and validation rows both have `answer_length` and `truncated_share`. Their curves need two names."""
    return "val_" + name.removeprefix("val_")


def read_rows(path: Path) -> dict[str, dict[int, dict[str, Any]]]:
    """Those of a `metrics.jsonl`, by split and step."""
    rows: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    *whole, last = read_text(path).split("\n")
    for number, line in enumerate([*whole, last], 1):
        try:
            row = json.loads(line)
            rows[row["split"]][int(row["step"])] = row  # a step that a resumed run repeated counts once
        except (ValueError, TypeError, KeyError) as error:
            if line.strip() and number <= len(whole):  # a run that was killed may leave its last line unfinished
                raise UserError(f"{path}, line {number}: not a row with a split and a step. Remove it.") from error
    return rows


def _columns(rows: dict[int, dict[str, Any]]) -> dict[str, Series]:
    columns: dict[str, Series] = defaultdict(dict)
    for step in sorted(rows):
        for key, value in rows[step].items():
            if key != "step" and type(value) in (int, float):
                columns[key][step] = value
    return dict(columns)
