"""Opening tokenizers, and choosing a run's tokenizer and chat template.

Whatever a tokenizer came as, it ends as a folder that means the same to transformers 4 and 5. The two rebuild parts of
one that has a model's own class, and not in the same way. Under the generic class, both take `tokenizer.json` as it is.
Runs belong to their token ids, so `load_tokenizer` gives the same in both releases: those of 4.57.
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus.storage import VERSION
from nemo_kd.data.tokenizer_classes import OFFLINE, load_in_5
from nemo_kd.errors import UserError, first_line
from nemo_kd.files import hub
from nemo_kd.files.cache import cached_folder, default_cache_dir
from nemo_kd.files.hashing import digest
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_object, read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
SETTINGS = "tokenizer_config.json"
USUAL_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_ONLY_IN_5 = ("backend", "is_local", "local_files_only", "model_specific_special_tokens")
_PAD_ON_THE_LEFT = ("Llama", "CodeLlama", "Gemma", "Cohere")  # classes whose default the generic one lacks
_CLASSES_IN_4 = dict.fromkeys(
    ("llama", "mistral", "mixtral", "phi3"), "LlamaTokenizer"
)  # 5 gives these the generic one
_OTHER_SOURCES = ("auto_map", "from_slow", "tokenizer_file", "vocab_file", "merges_file")
ModelTokenizers = Mapping[str, Path | None]
"""The folders under `teacher` and `student`."""


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def copy_tokenizer(source: Path, destination: Path) -> None:
    for file in (file for pattern in FILES for file in source.glob(pattern)):
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    given = read_object(source / SETTINGS) or {}
    settings = {key: value for key, value in given.items() if not _is_a_local_path(key, value)}
    if settings != given:
        write_settings(destination, settings)
    if "tokenizer_class" not in settings and (name := _class_name(source)):  # config.json tells it, and stays behind
        write_settings(destination, settings | {"tokenizer_class": name})


def _class_name(folder: Path) -> str | None:
    settings, config = (read_object(folder / name) or {} for name in (SETTINGS, "config.json"))
    if name := settings.get("tokenizer_class") or config.get("tokenizer_class"):
        return str(name)
    if "model_type" not in config:
        return None
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    known: Any = {**TOKENIZER_MAPPING_NAMES, **_CLASSES_IN_4}
    found = known.get(str(config["model_type"]))
    name = found[1] or found[0] if isinstance(found, tuple) else found  # 4.57 has a slow class and a fast one
    return "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def _is_a_local_path(key: str, value: object) -> bool:
    """Older releases of `transformers` noted where they had read the files."""
    return key.endswith(("name_or_path", "_file")) and isinstance(value, str) and Path(value).is_absolute()


def tokenizer_folder(name: str | Path, cache_dir: Path | None = None) -> Path:
    """`name` is a folder or a run, a Hub id, a `tokenizer.json`, a SentencePiece model, or a GPT-2 vocabulary."""
    cache = (cache_dir or default_cache_dir()) / "tokenizers"
    path = user_path(str(name).removeprefix("hf://")).absolute()
    if not path.exists():
        path = hub.download(str(name), [*FILES, "config.json"], "tokenizer")
    if path.is_dir():
        if folder := next(filter(has_tokenizer, (path, path / "hf", path / "context/nemo_tokenizer")), None):
            return _for_transformers_4(folder, cache)
        raise UserError(f"{name} holds no tokenizer (none of {', '.join(_VOCABULARIES)}).")
    if path.name in FILES and (path.parent / "tokenizer_config.json").is_file():
        return _for_transformers_4(path.parent, cache)
    if path.name.endswith("vocab.json"):
        merges = sorted(path.parent.glob("*merges.txt"))
        if len(merges) != 1:
            raise UserError(f"The vocabulary {path} needs one merges.txt beside it, and there are {len(merges)}.")
        return _wrap(cache, "GPT2Tokenizer", {"vocab.json": path, "merges.txt": merges[0]})
    if path.suffix == ".json":
        return _wrap(cache, "PreTrainedTokenizerFast", {"tokenizer.json": path})
    return _wrap_sentencepiece(path, cache)


def load_tokenizer(folder: Path | str, *, for_encoding: bool = True) -> "PreTrainedTokenizerFast":
    """Open the tokenizer in a folder, running none of the folder's code."""
    import transformers

    try:
        settings = read_object(Path(folder, SETTINGS)) or {}
        if transformers.__version__.startswith("4."):
            tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder), **OFFLINE)
        else:
            tokenizer = load_in_5(Path(folder), _class_name(Path(folder)) or "", settings, from_5=is_from_5(settings))
    except Exception as error:  # `tokenizers` raises the bare class
        raise UserError(
            f"Can't read a tokenizer in {folder}: {first_line(error)} "
            "Name a folder with a whole tokenizer.json and tokenizer_config.json."
        ) from error
    if for_encoding and not getattr(tokenizer, "is_fast", False):
        raise UserError(f"The tokenizer in {folder} has no tokenizer.json. Name one that has.")
    return tokenizer


def count_tokens(folder: Path | str) -> int:
    """One more than the highest id, added tokens included."""
    return int(max(load_tokenizer(folder, for_encoding=False).get_vocab().values())) + 1


def check_same_vocabulary(
    teacher_dir: Path,
    student_dir: Path,
    *,
    names: tuple[str, str] = ("the teacher", "the student"),
    way_out: str = "Set teacher.cross_tokenizer=true, or choose models that share one vocabulary.",
) -> None:
    """Refuse tokenizers that disagree on any id. Templates and the choice of end token may differ."""
    if Path(teacher_dir).resolve() == Path(student_dir).resolve():
        return
    first, second = (
        {index: token for token, index in load_tokenizer(folder).get_vocab().items()}
        for folder in (teacher_dir, student_dir)
    )
    differing = sorted(index for index in first.keys() | second.keys() if first.get(index) != second.get(index))
    if differing:
        index = differing[0]
        one, other = (repr(tokens[index]) if index in tokens else "absent" for tokens in (first, second))
        raise UserError(
            f"The tokenizers of {names[0]} ({teacher_dir}) and {names[1]} ({student_dir}) differ in "
            f"{len(differing):,} ids: id {index} is {one} for {names[0]} and {other} for {names[1]}. {way_out}"
        )


def _for_transformers_4(folder: Path, cache: Path) -> Path:
    """The folder itself, or a copy with its settings respelled if transformers 5 saved it."""
    settings = read_object(folder / SETTINGS) or {}
    if not is_from_5(settings):
        return folder

    def build(copy: Path) -> None:
        copy_tokenizer(folder, copy)
        write_settings(copy, respelled_for_4(settings, read_object(folder / "tokenizer.json")))

    files = sorted(file for pattern in FILES for file in folder.glob(pattern))
    key = digest("from 5", [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files])
    return cached_folder(cache / key, build)


def _wrap_sentencepiece(path: Path, cache: Path) -> Path:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is not a SentencePiece model. Name a Hugging Face tokenizer instead.") from error
    ids = {"unk_token": model.unk_id(), "bos_token": model.bos_id(), "eos_token": model.eos_id()}
    special = {role: model.id_to_piece(index) if index >= 0 else None for role, index in ids.items()}
    return _wrap(cache, "LlamaTokenizer", {"tokenizer.model": path}, legacy=False, add_bos_token=False, **special)


def _wrap(cache: Path, tokenizer_class: str, files: dict[str, Path], **settings: object) -> Path:
    def build(folder: Path) -> None:
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        write_settings(folder, {"tokenizer_class": tokenizer_class, **settings})

    key = digest(tokenizer_class, [file.read_bytes().hex() for file in files.values()])
    return cached_folder(cache / key, build)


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
    def build(folder: Path) -> None:
        tokenizer.save_pretrained(folder)
        if is_from_5(settings := read_object(folder / SETTINGS) or {}):
            write_settings(folder, respelled_for_4(settings, read_object(folder / "tokenizer.json")))

    key = digest(VERSION, tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template)
    return cached_folder(cache / f"tokenizer-{key}", build)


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
