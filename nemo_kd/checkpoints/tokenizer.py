"""The tokenizer that travels with a model. Whatever it came as, it ends as a folder that `transformers` opens."""

import shutil
from pathlib import Path

from nemo_kd.cache import cached_folder, default_cache_dir
from nemo_kd.checkpoints import hub
from nemo_kd.checkpoints.storage.text import write_json
from nemo_kd.errors import UserError
from nemo_kd.files import digest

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


def tokenizer_folder(name: str | Path) -> Path:
    """`name` is a folder, a Hugging Face id, a `tokenizer.json`, a SentencePiece model, or a GPT-2 vocabulary."""
    path = Path(str(name).removeprefix("hf://")).expanduser()
    if not path.exists():
        path = hub.download(str(name).removeprefix("hf://"), FILES, "tokenizer")
    if path.is_dir():
        if not has_tokenizer(path):
            raise UserError(f"{name} holds no tokenizer (none of {', '.join(_VOCABULARIES)}).")
        return path
    if path.name in _VOCABULARIES and (path.parent / "tokenizer_config.json").is_file():
        return path.parent
    if path.name.endswith("vocab.json"):
        merges = sorted(path.parent.glob("*merges.txt"))
        if len(merges) != 1:
            raise UserError(f"The vocabulary {path} needs one merges.txt beside it, and there are {len(merges)}.")
        return _wrap("GPT2Tokenizer", {"vocab.json": path, "merges.txt": merges[0]})
    if path.suffix == ".json":
        return _wrap("PreTrainedTokenizerFast", {"tokenizer.json": path})
    return _wrap_sentencepiece(path)


def count_tokens(folder: Path) -> int:
    from transformers import AutoTokenizer

    try:
        return 1 + max(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab().values())
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"Can't load the tokenizer in {folder}: {error}") from error


def _wrap_sentencepiece(path: Path) -> Path:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is not a SentencePiece model. Name a Hugging Face tokenizer instead.") from error
    ids = {"unk_token": model.unk_id(), "bos_token": model.bos_id(), "eos_token": model.eos_id()}
    special = {role: model.id_to_piece(index) if index >= 0 else None for role, index in ids.items()}
    return _wrap("LlamaTokenizer", {"tokenizer.model": path}, legacy=False, add_bos_token=False, **special)


def _wrap(tokenizer_class: str, files: dict[str, Path], **settings: object) -> Path:
    def build(folder: Path) -> None:
        for name, file in files.items():
            shutil.copyfile(file, folder / name)
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": tokenizer_class, **settings})

    key = digest(tokenizer_class, [file.read_bytes().hex() for file in files.values()])
    return cached_folder(default_cache_dir() / "tokenizers" / key, build)
