"""The JSON files of a checkpoint."""

import itertools
import json
from pathlib import Path

from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.errors import UserError
from nemo_kd.files.text import as_text

_LARGEST, _DEEPEST = 2**25, 64


def read_json(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    if span.size > _LARGEST:
        raise UserError(f"{span} is over {_LARGEST >> 20} MB, too large for a model's settings. Check the file.")
    too_deep = UserError(f"{span} is nested too deeply, over the limit of {_DEEPEST} levels. Check the file.")
    try:
        with as_text(span.open(), "replace") as text:
            values = json.load(text)
    except ValueError as error:
        raise UserError(f"{span} is not valid JSON: {error}. Correct it, or copy it again.") from error
    except RecursionError as error:
        raise too_deep from error
    level = [values]
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(itertools.chain.from_iterable(inner))
    if level:
        raise too_deep
    return Settings(values, span)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
