"""Opening tokenizers, and checking that two of them mean the same by each id."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_kd.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILES = ["tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*", "config.json"]


def load_tokenizer(folder: Path | str) -> "PreTrainedTokenizerFast":
    """Open the tokenizer in a folder, running none of the folder's code."""
    if not Path(folder).is_dir():
        raise UserError(f"The tokenizer folder {folder} doesn't exist. Set data.tokenizer to one that does.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False, local_files_only=True)
    except Exception as error:  # `tokenizers` raises the bare class
        raise UserError(
            f"Can't read a tokenizer in {folder}: {first_line(error)} "
            "Set data.tokenizer to a folder with a whole tokenizer.json and tokenizer_config.json."
        ) from error
    if not getattr(tokenizer, "is_fast", False):
        raise UserError(f"The tokenizer in {folder} has no tokenizer.json. Set data.tokenizer to one that has.")
    return tokenizer


def vocabulary_size(tokenizer: "PreTrainedTokenizerFast") -> int:
    """One more than the highest id, added tokens included."""
    return int(max(tokenizer.get_vocab().values())) + 1


def check_same_vocabulary(
    teacher_dir: Path, student_dir: Path, *, names: tuple[str, str] = ("the teacher", "the student")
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
            f"{len(differing):,} ids: id {index} is {one} for {names[0]} and {other} for {names[1]}. "
            "Distillation needs one vocabulary: choose models that share it, or prune the student from the teacher."
        )


def find_tokenizer(key: str, name: str) -> Path:
    """The folder for a path or a Hugging Face id. Downloads no weights."""
    path = Path(name).expanduser()
    if path.exists():
        folder = path if path.is_dir() else path.parent
        inside = (folder / "hf", folder / "context" / "nemo_tokenizer")
        return next((inner for inner in inside if inner.is_dir()), folder).absolute()
    if not names_hub_repository(name):
        raise UserError(f"{key}={name} doesn't exist. Give `teacher`, `student`, a folder or a Hugging Face id.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name.removeprefix("hf://"), allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise UserError(f"{key}={name} is no folder, and can't be downloaded: {first_line(error)}") from error


def names_hub_repository(name: str) -> bool:
    """Whether a name that is no path looks like `owner/name`, rather than like a slip in a relative path."""
    return name.startswith("hf://") or (bool(HUB_NAME.fullmatch(name)) and not Path(name).parent.exists())


def first_line(error: BaseException) -> str:
    """Another library's message, as one sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ") + "."
