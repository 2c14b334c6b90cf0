"""A run's `scores/`: the scored answers of each validation, and the teacher's tokens, which a resumed run reuses."""

import json
from pathlib import Path
from typing import Any

from nemo_kd.errors import UserError
from nemo_kd.files.atomic import write_text
from nemo_kd.files.owned import SCORES
from nemo_kd.files.privacy import EVERYONE, restrict
from nemo_kd.files.text import read_object
from nemo_kd.scoring.scores import VERSION, Generated, ScoredExample, Scores

_TEACHER = "teacher.json"


class ScoreFiles:
    """A file that is damaged counts as missing."""

    def __init__(self, out_dir: Path, mode: int = EVERYONE) -> None:
        self._folder, self._mode = out_dir / SCORES, mode

    def write(self, step: int, scores: Scores) -> None:
        self._write(_name(step), vars(scores) | {"examples": [each.row() for each in scores.examples]})

    def read(self, step: int) -> Scores | None:
        values = self._read(_name(step))
        try:
            return Scores(list(map(ScoredExample.from_row, values.pop("examples"))), **values)
        except (KeyError, TypeError):
            return None

    def write_teacher(self, asked: str, setup: str, generated: Generated) -> None:
        """`asked` is a fingerprint of all that decides the answers, and `setup` of what decides their speed."""
        self._write(_TEACHER, {"asked": asked, "setup": setup} | generated._asdict())

    def read_teacher(self, asked: str, setup: str) -> Generated | None:
        values = self._read(_TEACHER)
        if values.get("asked") != asked or not values.keys() >= {"setup", *Generated._fields}:
            return None
        return Generated(values["answers"], values["tokens_per_second"] if values["setup"] == setup else None)

    def _write(self, name: str, values: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        restrict(self._folder, self._mode)
        write_text(self._folder / name, json.dumps({"version": VERSION} | values, default=str), self._mode)

    def _read(self, name: str) -> dict[str, Any]:
        values = read_object(file := self._folder / name) or {}
        if isinstance(version := values.pop("version", None), int) and version > VERSION:
            raise UserError(f"{file} has version {version}, and this release reads version {VERSION}. Upgrade nemo_kd.")
        return values


def _name(step: int) -> str:
    return f"step_{step:08d}.json"
