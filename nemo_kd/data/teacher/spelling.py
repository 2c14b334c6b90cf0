"""A tokenizer's tokens as the bytes that they stand for. Bytes are held as Latin-1 text, one character for each."""

import json
import re
from pathlib import Path
from typing import Any

from nemo_kd.data.tokenizer import load_tokenizer

_SPACE = "\u2581"  # SentencePiece's
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_NOT_UTF8 = re.compile("([\udc80-\udcff])")
# A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_FROM_BYTE_LEVEL = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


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
