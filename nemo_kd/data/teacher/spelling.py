"""A tokenizer's tokens as the bytes that they stand for, and the stretches that two texts of such bytes share.

Bytes are held as Latin-1 text, one character for each.
"""

import difflib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_kd.data.tokenizer import load_tokenizer

_SPACE = "\u2581"  # SentencePiece's
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NOT_UTF8 = re.compile("([\udc80-\udcff])")
# A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_FROM_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
END = "\u0100"
"""Stands for any token that ends an answer."""
_WORD = re.compile("[A-Za-z0-9]+|[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)  # or one character, as its bytes
_SURE = 12  # bytes in common that are no chance
_WINDOW = 200  # bytes in which two texts are first looked at, to find where they meet again
_AROUND_AN_ANSWER = " \t\r\n" + END


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1")


class Spelling:
    def __init__(self, folder: Path, size: int) -> None:
        """Ids from `size` on take no part."""
        from tokenizers import Tokenizer

        backend = load_tokenizer(folder).backend_tokenizer
        definition = json.loads(backend.to_str())
        model = definition["model"]
        self.ids: dict[str, int] = {name: index for name, index in backend.get_vocab().items() if index < size}
        added = [token for token in definition["added_tokens"] if token["id"] < size]
        self.added = {token["content"] for token in added}
        self.special = {token["content"] for token in added if token["special"]}
        marks_words = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        self.keeps_bytes = model["type"] in ("BPE", "Unigram") and not marks_words

        is_byte_level = '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
        self.texts = [""] * size
        for name, index in self.ids.items():
            if is_byte_level:
                text = name.translate(_FROM_BYTE_LEVEL)
                self.texts[index] = as_bytes(name) if name in self.added or max(text, default="") > "\xff" else text
            elif byte := _BYTE_TOKEN.fullmatch(name):
                self.texts[index] = chr(int(byte[1], 16))
            else:
                self.texts[index] = as_bytes(name.replace(_SPACE, " "))
        self._single = {text: index for index, text in enumerate(self.texts) if len(text) == 1}
        self._backend = Tokenizer.from_str(json.dumps(_verbatim(definition)))
        self._backend.encode_special_tokens = True

    def encode(self, text: str) -> list[int]:
        """Any bytes, with no space put in front, and no special token read in them."""
        ids = []
        for at, part in enumerate(_NOT_UTF8.split(text.encode("latin-1").decode(errors="surrogateescape"))):
            if at % 2 == 0:
                ids += [index for index in self._backend.encode(part).ids if index < len(self.texts)]
            elif (byte := chr(ord(part) - 0xDC00)) in self._single:
                ids.append(self._single[byte])
        return ids


def _verbatim(definition: dict[str, Any]) -> dict[str, Any]:
    """The same tokenizer, without the steps that add to a text or change it."""
    marks_spaces = _SPACE in json.dumps(definition["normalizer"], ensure_ascii=False)
    return definition | {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE} if marks_spaces else None,
        "pre_tokenizer": definition["pre_tokenizer"] and _without_prefix(definition["pre_tokenizer"]),
        "added_tokens": [token | {"lstrip": False, "rstrip": False} for token in definition["added_tokens"]],
        **dict.fromkeys(("post_processor", "truncation", "padding")),
    }


def _without_prefix(step: dict[str, Any]) -> dict[str, Any]:
    """`WhitespaceSplit` drops the spaces, which only the prefix of each word would bring back."""
    changes = {
        "add_prefix_space": False,
        "prepend_scheme": "never",
        "pretokenizers": [
            _without_prefix(each) for each in step.get("pretokenizers", ()) if each["type"] != "WhitespaceSplit"
        ],
    }
    return {key: changes.get(key, value) for key, value in step.items()}


def in_common(ours: str, theirs: str) -> Iterator[tuple[int, int, int]]:
    """Where each stretch that both hold begins in the one and in the other, and its size."""
    core, their_core = ours.strip(_AROUND_AN_ANSWER), theirs.strip(_AROUND_AN_ANSWER)
    if not (ours.startswith(theirs) or theirs.startswith(ours)) and (core in theirs or their_core in ours):
        # With the position after it, where either model may end the answer.
        if core in theirs:
            yield ours.find(core), theirs.rfind(core), len(core) + 1
        else:
            yield ours.rfind(their_core), theirs.find(their_core), len(their_core) + 1
        return
    # Comparing all with all would take quadratic time, and the two differ only here and there.
    at = their_at = 0
    while max(len(ours) - at, len(theirs) - their_at) > _WINDOW and at < len(ours) and their_at < len(theirs):
        ahead = ours[at : at + _WINDOW], theirs[their_at : their_at + _WINDOW]
        found = [(0, 0, len(ahead[0]))] if ahead[0] == ahead[1] else _matches(*ahead)
        is_dense = sum(size for _, _, size in found) >= _WINDOW / 3
        while found and found[-1][2] < _SURE and not (is_dense and max(found[-1][:2]) < _WINDOW * 3 / 4):
            found.pop()  # it may be chance
        yield from ((at + start, their_at + their_start, size) for start, their_start, size in found)
        if found:
            at, their_at = at + found[-1][0] + found[-1][2], their_at + found[-1][1] + found[-1][2]
        else:
            at, their_at = _next_meeting(ours, theirs, at, their_at)
    last = _matches(ours[at:], theirs[their_at:]) if at < len(ours) and their_at < len(theirs) else []
    yield from ((at + start, their_at + their_start, size) for start, their_start, size in last)


def _next_meeting(ours: str, theirs: str, at: int, their_at: int) -> tuple[int, int]:
    """Where both go on with the same text, or else where their last windows begin."""
    step = 2 * _SURE
    for start in range(at + 1, len(ours) - step, step):
        if (their_start := theirs.find(ours[start : start + step], their_at)) >= 0:
            return start, their_start
    return max(at, len(ours) - _WINDOW), max(their_at, len(theirs) - _WINDOW)


def _matches(ours: str, theirs: str) -> list[tuple[int, int, int]]:
    words, their_words = _WORD.findall(ours), _WORD.findall(theirs)
    starts, their_starts = ([0, *itertools.accumulate(map(len, each))] for each in (words, their_words))
    found = []
    matcher = difflib.SequenceMatcher(None, words, their_words, autojunk=False)
    for tag, first, end, their_first, their_end in matcher.get_opcodes():
        start, their_start = starts[first], their_starts[their_first]
        one, other = ours[start : starts[end]], theirs[their_start : their_starts[their_end]]
        shared = one if tag == "equal" else os.path.commonprefix([one, other])  # noqa: RUF071 (these are words)
        if len(shared) >= _SURE or re.search(rf"[\w{END}]", shared):  # punctuation is what any two frames share
            found.append((start, their_start, len(shared)))
    return found
