"""A tokenizer in transformers 5, with the ids that its class gives in 4.57.

A class of 5 puts its own rules for splitting text in the place of those in `tokenizer.json`, and passes over settings
that 4.57 follows. Runs and recordings belong to their ids, so here a class gives only its defaults.
"""

import inspect
from pathlib import Path
from typing import Any

OFFLINE: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# The classes that follow `add_bos_token` and `add_eos_token` in 4.57, with their default for the first.
_ADDS_START = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
_DEFAULTS_OF_5_ALONE = {("Gemma", "mask_token"), ("GPTNeoX", "pad_token")}


def load_in_5(folder: Path, class_name: str, settings: dict[str, Any], *, from_5: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    name = class_name.removesuffix("Fast")
    family, own_class = name.removesuffix("Tokenizer"), tokenizer_class_from_name(name) if name else None
    if own_class is None and "auto_map" in settings:
        raise ValueError("It needs code of its own, which is never run.")
    # Llama's class would read any SentencePiece model as a BPE.
    if (folder / "tokenizer.json").is_file() or family == "Llama":
        side = settings.get("padding_side") or getattr(own_class, "padding_side", "right")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(str(folder), padding_side=side, **OFFLINE)
        _add_default_tokens(tokenizer, own_class or PreTrainedTokenizerFast, family)
    else:
        tokenizer = (own_class or AutoTokenizer).from_pretrained(str(folder), **OFFLINE)
    if tokenizer.is_fast and not from_5:
        _follow_settings(tokenizer, settings, family, folder)
    return tokenizer


def _add_default_tokens(tokenizer: Any, own_class: type, family: str) -> None:
    for role, parameter in inspect.signature(own_class).parameters.items():
        is_default = role not in tokenizer.init_kwargs and (family, role) not in _DEFAULTS_OF_5_ALONE
        if is_default and role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and isinstance(parameter.default, str):
            if parameter.default not in tokenizer.get_added_vocab():  # adding it again would reset its flags
                tokenizer.add_tokens(parameter.default, special_tokens=True)
            setattr(tokenizer, role, parameter.default)


def _follow_settings(tokenizer: Any, settings: dict[str, Any], family: str, folder: Path) -> None:
    from tokenizers import AddedToken, pre_tokenizers, processors

    backend, adds_space = tokenizer.backend_tokenizer, settings.get("add_prefix_space")
    has_definition = (folder / "tokenizer.json").is_file()
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = bool(adds_space)
    framing = backend.post_processor
    is_template = isinstance(framing, processors.TemplateProcessing)
    if is_template and not any(framing.num_special_tokens_to_add(is_pair) for is_pair in (False, True)):
        backend.post_processor = None  # 5 puts in one that adds nothing, for which an export would rewrite the file
    if family in _ADDS_START:
        tokenizer.add_bos_token = settings.get("add_bos_token", _ADDS_START[family])
        tokenizer.add_eos_token = settings.get("add_eos_token", False)
    if family == "Llama" and (folder / "tokenizer.model").is_file() and (adds_space is not None or not has_definition):
        _mark_spaces(backend, adds_space=adds_space is not False, legacy=settings.get("legacy") is not False)
        if not has_definition:
            _add_symbols(backend, folder / "tokenizer.model")
    if family == "GPT2" and not has_definition and "added_tokens_decoder" not in settings:
        backend.add_tokens([AddedToken(name, normalized=True, special=True) for name in tokenizer.all_special_tokens])


def _add_symbols(backend: Any, file: Path) -> None:
    """A SentencePiece model's control and user-defined symbols are never split."""
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import import_protobuf

    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    pieces = import_protobuf().ModelProto.FromString(file.read_bytes()).pieces
    symbols = [each for each in pieces if each.type in (each.CONTROL, each.USER_DEFINED) and each.piece not in added]
    backend.add_tokens(
        [AddedToken(each.piece, normalized=False, special=each.type == each.CONTROL) for each in symbols]
    )


def _mark_spaces(backend: Any, *, adds_space: bool, legacy: bool) -> None:
    """As 4.57 converts Llama's SentencePiece model. With `legacy`, text after a special token gets a space too."""
    from tokenizers import decoders, normalizers, pre_tokenizers

    if legacy:
        steps = [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
    else:
        scheme = "first" if adds_space else "never"
        backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace("▁", scheme, split=False)
    joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joined + [decoders.Strip(" ", left=1)] * adds_space)
