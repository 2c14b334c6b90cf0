"""Questions about Python's standard library. Their answers are the first paragraphs of its docstrings."""

import importlib
import inspect
import json
import random
from pathlib import Path
from typing import Any

import transformers
from commands import MODEL

SYSTEM = {"role": "system", "content": "Answer briefly."}
_MODULES = """argparse ast asyncio base64 bisect builtins calendar cmath codecs collections configparser contextlib csv
datetime decimal difflib dis doctest filecmp fnmatch fractions ftplib functools gc glob gzip heapq imaplib inspect io
ipaddress itertools json locale logging mailbox math mimetypes operator os os.path pathlib pdb pickle platform pprint
queue random re select shlex shutil signal smtplib socket sqlite3 statistics string struct subprocess sys tarfile
tempfile textwrap threading time tokenize traceback typing unicodedata unittest urllib.parse uuid warnings weakref
zipfile zlib"""


def conversations() -> list[list[dict[str, str]]]:
    """In a fixed order, and with no answer twice."""
    found = {}
    for module in map(importlib.import_module, _MODULES.split()):
        for name, function in _functions(module, module.__name__):
            answer = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
            if 30 <= len(answer) <= 160 and answer[0].isupper() and answer.endswith("."):
                found.setdefault(answer, f"In one sentence, what does Python's {name} do?")
    pairs = sorted(found.items())
    random.Random(0).shuffle(pairs)
    return [[SYSTEM, {"role": "user", "content": q}, {"role": "assistant", "content": a}] for a, q in pairs]


def _functions(owner: Any, prefix: str) -> list[tuple[str, Any]]:
    found = []
    for name, member in sorted(vars(owner).items()):
        if inspect.isroutine(member) and not name.startswith("_"):
            found.append((f"{prefix}.{name}", member))
        elif inspect.isclass(member) and inspect.ismodule(owner) and not name.startswith("_"):
            found += _functions(member, f"{prefix}.{name}")
    return found


def write_rows(file: Path, rows: list[dict[str, Any]]) -> Path:
    """A file that is there keeps its time, so that a run on it resumes."""
    if not file.exists():
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def uneven_prompts(count: int) -> list[list[int]]:
    """Up to two questions with their answers come before the one that is asked."""
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(MODEL), conversations()
    lines = [f"{question['content']}\n{answer['content']}\n\n" for _, question, answer in rows]
    texts = ["".join(lines[3 * n : 3 * n + n % 3]) + rows[3 * n + 2][1]["content"] + "\n" for n in range(count)]
    return tokenizer(texts).input_ids
