"""Which tokenizer and chat template a run uses."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus.storage import VERSION
from nemo_kd.data.tokenizer import check_same_vocabulary, load_tokenizer, tokenizer_folder
from nemo_kd.errors import UserError
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ModelTokenizers = Mapping[str, Path | None]
"""The folders under `teacher` and `student`."""


def choose_tokenizer(
    config: DataConfig, models: ModelTokenizers, cache: Path, *, chat: bool
) -> tuple["PreTrainedTokenizerFast", Path] | tuple[None, None]:
    """The tokenizer with the run's template, and a folder that holds just that."""
    if config.tokenizer is not None:
        folders = [_named_folder("data.tokenizer", config.tokenizer, models, cache)]
        for model, folder in models.items():
            if folder and config.tokenizer not in models:
                names, way_out = (f"the {model}", "data.tokenizer"), "Name one with the model's vocabulary."
                check_same_vocabulary(folder, folders[0], names=names, way_out=way_out)
    else:
        preferred = ("teacher", "student") if chat else ("student", "teacher")
        folders = [folder for model in preferred if (folder := models[model])]
    if not folders:
        if config.chat_template is not None:
            raise UserError("data.chat_template needs a tokenizer, and no model came with one. Set data.tokenizer.")
        return None, None
    tokenizer, folder = load_tokenizer(folders[0]), folders[0]
    if config.chat_template is None:
        lacks_template = chat and not tokenizer.chat_template and len(folders) > 1
        if lacks_template and (other := load_tokenizer(folders[1])).chat_template:
            return other, folders[1]
        return tokenizer, folder
    tokenizer.chat_template = _named_template(config.chat_template, models, cache)
    return tokenizer, _saved(tokenizer, cache)


def with_template_defaults(folder: Path, variables: Mapping[str, Any], cache: Path) -> Path:
    """The tokenizer, with a template that gives the trained prompt to a caller who sets none of these variables."""
    tokenizer = load_tokenizer(folder) if variables else None
    if not tokenizer or not tokenizer.chat_template:
        return folder
    # Python's literals are Jinja's too. A template's first line break after a tag is not printed.
    lines = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    )
    given = tokenizer.chat_template
    named = given if isinstance(given, dict) else {"": given}
    changed = {name: lines + text.removeprefix(lines) for name, text in named.items()}
    tokenizer.chat_template = changed if isinstance(given, dict) else changed[""]
    return _saved(tokenizer, cache)


def _saved(tokenizer: "PreTrainedTokenizerFast", cache: Path) -> Path:
    key = digest(VERSION, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template)
    return cached_folder(cache / f"tokenizer-{key}", tokenizer.save_pretrained)


def _named_folder(key: str, name: str, models: ModelTokenizers, cache: Path) -> Path:
    if name not in models:
        path = user_path(name)
        in_a_model = path.is_file() and path.with_name("config.json").exists()  # then it stands for that folder
        try:
            return tokenizer_folder(path.parent if in_a_model else name, cache)
        except UserError as error:
            raise UserError(f"{key}: {error} It also takes `teacher` or `student`.") from error
    if (folder := models[name]) is None:
        raise UserError(f"{key}={name}, but this run has no {name} with a tokenizer. Give a tokenizer's folder.")
    return folder


def _named_template(name: str, models: ModelTokenizers, cache: Path) -> Any:
    if name.lower() == "none":
        return None
    if "{{" in name or "{%" in name:
        return name
    path = user_path(name)
    if name not in models and path.is_file() and path.suffix.lower() != ".json":
        return read_text(path)
    if template := load_tokenizer(_named_folder("data.chat_template", name, models, cache)).chat_template:
        return template
    raise UserError(f"data.chat_template={name} has no chat template. Give a Jinja file or an instruct model.")
