"""The JSON files of a checkpoint."""

import json
from pathlib import Path

from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.storage.stored import Span
from nemo_kd.errors import UserError
from nemo_kd.files.text import as_text


def read_json(file: Path | Span) -> Settings:
    span = Span.of(file) if isinstance(file, Path) else file
    try:
        with as_text(span.open(), "replace") as text:
            return Settings(json.load(text), span)
    except json.JSONDecodeError as error:
        raise UserError(f"{span} is not valid JSON: {error}. Correct it, or copy it again.") from error


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
