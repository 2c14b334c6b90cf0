"""Tokenizers. Whatever one came as, it ends as a folder that `transformers` opens."""

import contextlib
import hashlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.data.tokenizer_settings import SETTINGS, is_from_5, respelled_for_4, write_settings
from nemo_kd.errors import UserError, first_line
from nemo_kd.files import hub
from nemo_kd.files.cache import cached_folder, default_cache_dir
from nemo_kd.files.hashing import digest
from nemo_kd.files.paths import user_path
from nemo_kd.files.text import read_object

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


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
    if "tokenizer_class" not in settings and (source / "config.json").is_file():  # which tells it, and stays behind
        with contextlib.suppress(UserError):  # whoever opens the copy is told
            name = type(load_tokenizer(source, for_encoding=False)).__name__
            write_settings(destination, settings | {"tokenizer_class": name})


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
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False, local_files_only=True)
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
