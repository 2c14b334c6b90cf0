"""The JSON files of a checkpoint."""

import json
from pathlib import Path

from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.errors import UserError
from nemo_kd.files.text import as_text, check_depth, too_deep

_LARGEST = 2**25


def read_json(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    if span.size > _LARGEST:
        raise UserError(f"{span} is over {_LARGEST >> 20} MB, too large for a model's settings. Check the file.")
    try:
        with as_text(span.open(), "replace") as text:
            values = json.load(text)
    except ValueError as error:
        raise UserError(f"{span} is not valid JSON: {error}. Correct it, or copy it again.") from error
    except RecursionError as error:
        raise too_deep(span) from error
    check_depth(values, span)
    return Settings(values, span)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
