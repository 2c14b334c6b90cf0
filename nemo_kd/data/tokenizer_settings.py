"""A `tokenizer_config.json` that means the same to transformers 4 and 5.

The two rebuild parts of a tokenizer that has a model's own class, and not in the same way. Under the generic class,
both take `tokenizer.json` as it is.
"""

import json
from pathlib import Path
from typing import Any

SETTINGS = "tokenizer_config.json"
USUAL_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_ONLY_IN_5 = ("backend", "is_local", "local_files_only", "model_specific_special_tokens")
_PAD_ON_THE_LEFT = ("Llama", "CodeLlama", "Gemma", "Cohere")  # classes whose default the generic one lacks
_OTHER_SOURCES = ("auto_map", "from_slow", "tokenizer_file", "vocab_file", "merges_file")


def is_from_5(settings: dict[str, Any]) -> bool:
    has_list = isinstance(settings.get("extra_special_tokens"), list)
    return has_list or "backend" in settings or settings.get("tokenizer_class") == "TokenizersBackend"


def respelled_for_4(settings: dict[str, Any], definition: dict[str, Any] | None) -> dict[str, Any]:
    """`definition` is the content of `tokenizer.json`, if there is one."""
    named = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    named = {key: value for key, value in named.items() if key not in USUAL_TOKENS}
    respelled = {key: value for key, value in settings.items() if key not in _ONLY_IN_5}
    if isinstance(extra := settings.get("extra_special_tokens") or [], list):
        earlier = settings.get("additional_special_tokens") or []
        if isinstance(earlier, list) and (unnamed := earlier + extra):  # else loading names the fault
            respelled["additional_special_tokens"] = unnamed
        respelled["extra_special_tokens"] = named
    if str(settings.get("tokenizer_class")).startswith(_PAD_ON_THE_LEFT):
        respelled.setdefault("padding_side", "left")
    return as_generic(respelled, definition) if definition else respelled


def as_generic(settings: dict[str, Any], definition: dict[str, Any]) -> dict[str, Any]:
    generic = {"model_input_names": ["input_ids", "attention_mask"]}  # 4 would add an input that no model here takes
    generic |= {key: value for key, value in settings.items() if key not in _OTHER_SOURCES}
    if isinstance(splitter := definition.get("pre_tokenizer"), dict) and "add_prefix_space" in splitter:
        generic["add_prefix_space"] = splitter["add_prefix_space"]  # 4 overwrites the file's with this one
    return generic | {"tokenizer_class": "PreTrainedTokenizerFast"}


def is_taken_as_it_is(settings: dict[str, Any], definition: dict[str, Any]) -> bool:
    """Whether transformers 4 loads `tokenizer.json` unchanged."""
    generic = as_generic(settings, definition)
    return all(settings.get(key, False) == generic.get(key, False) for key in ("tokenizer_class", "add_prefix_space"))


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
