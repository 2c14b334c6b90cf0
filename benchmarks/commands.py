"""The commands, called in this process so that they share one import of NeMo, and the data for experiments."""

import contextlib
import io
import json
import random
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 128


def call(command: ModuleType, *arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := command.main([str(argument) for argument in arguments]):
            raise SystemExit(status)
    return output.getvalue()


def part_of(setting: str, numerator: int, denominator: int) -> int:
    """Of one of `MODEL`'s sizes, as `transformers` names it."""
    return getattr(transformers.AutoConfig.from_pretrained(MODEL), setting) * numerator // denominator


def metrics(run: Path, split: str) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def write_windows(text: str, count: int, file: Path, tokenizer: str = MODEL) -> Path:
    """Rows of `LENGTH` counted tokens from all through the text, none overlapping."""
    ids = transformers.AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids
    starts = random.Random(0).sample(range(0, len(ids) - LENGTH, LENGTH + 1), count)
    if not file.exists():
        file.write_text("".join(json.dumps({"input_ids": ids[at : at + LENGTH + 1]}) + "\n" for at in starts))
    return file


def split_corpus(corpus: Path, sequences: int, folder: Path, tokenizer: str = MODEL) -> tuple[Path, Path]:
    """Training rows from the first nine tenths, and 4,096 held-out tokens from the last."""
    text = corpus.read_text(encoding="utf-8")
    cut = len(text) * 9 // 10
    folder.mkdir(parents=True, exist_ok=True)
    rows = write_windows(text[:cut], sequences, folder / "train.jsonl", tokenizer)
    return rows, write_windows(text[cut:], 32, folder / "in.jsonl", tokenizer)
