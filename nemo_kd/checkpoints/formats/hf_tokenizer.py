"""The tokenizer of an export, which has to give the ids of training in transformers 4 and 5."""

import json
import logging
from pathlib import Path
from typing import Any

from nemo_kd.data.tokenizer import copy_tokenizer, load_tokenizer
from nemo_kd.data.tokenizer_settings import SETTINGS, USUAL_TOKENS, as_generic, is_taken_as_it_is, write_settings
from nemo_kd.errors import UserError
from nemo_kd.files.text import read_object

logger = logging.getLogger(__name__)


def export_tokenizer(source: Path, folder: Path, model_type: str) -> None:
    copy_tokenizer(source, folder)
    settings, definition = read_object(folder / SETTINGS) or {}, read_object(folder / "tokenizer.json")
    # Whether transformers mends Mistral's regex depends on the source's config. The export gets the result.
    if settings.pop("fix_mistral_regex", False) or not definition or not is_taken_as_it_is(settings, definition):
        try:
            settings, definition = _as_loaded(source, folder, settings)
        except UserError as error:  # such as for one with code of its own; the weights are of use all the same
            logger.warning(f"The tokenizer of {source} is copied unchecked. {error}")
            return
    if model_type == "qwen2":  # transformers 5 uses Qwen's class all the same, which has defaults for these
        settings = dict.fromkeys(USUAL_TOKENS) | settings
    write_settings(folder, as_generic(settings, definition))
    if model_type == "qwen2" and not _splits_as_qwen(definition):
        logger.warning(
            "In transformers 5, AutoTokenizer gives every Qwen2 model Qwen's rules for splitting text, and this "
            "tokenizer has others. There, open it with PreTrainedTokenizerFast.from_pretrained."
        )


def _as_loaded(source: Path, folder: Path, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the `tokenizer.json`, which is rewritten if need be, with all that its class adds on loading."""
    from tokenizers import Tokenizer

    tokenizer, file = load_tokenizer(source), folder / "tokenizer.json"
    backend = tokenizer.backend_tokenizer
    definition = backend.to_str()
    if not file.is_file() or Tokenizer.from_file(str(file)).to_str() != definition:
        file.write_text(backend.to_str(pretty=True), encoding="utf-8")
    return settings | {"padding_side": tokenizer.padding_side} | tokenizer.special_tokens_map, json.loads(definition)


def _splits_as_qwen(definition: dict[str, Any]) -> bool:
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    has_regex = json.dumps(PRETOKENIZE_REGEX) in json.dumps(definition.get("pre_tokenizer"))
    return has_regex and '"NFC"' in json.dumps(definition.get("normalizer"))
