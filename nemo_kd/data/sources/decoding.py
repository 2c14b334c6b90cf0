"""From a file's bytes to text, and from Arrow's records to the rows that JSON lines would give.

Errors name the file, and the line where there is one.
"""

import datetime
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from nemo_kd.errors import UserError, first_line
from nemo_kd.files.text import as_text

OnBytes = Callable[[int], object]
"""Told how many more bytes of the input have been read."""

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"(?s:.{257})ustar[\x00 ]": "a tar archive. Unpack it and name the folder",
    rb"\x1f\x8b|BZh[1-9]1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed. End its name in .gz, .bz2, .xz or .zst",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")
Restore = Callable[[Any], Any]
_TEXT_FIELDS = ("content", "value", "text", "prompt", "completion", "output", "response", "answer")
_USUAL_ORDER = (
    "id",
    "type",
    "name",
    "function",
    "description",
    "items",
    "enum",
    "parameters",
    "properties",
    "required",
)


def ignore_progress(count: int) -> None:
    pass


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, progress: OnBytes) -> None:
        super().__init__(path)
        self._progress = progress

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._progress(count)
        return count


def _decompressed(file: Any, compression: str | None) -> Any:
    import fsspec.compression

    if compression == "zstd":  # the library that fsspec uses for it takes a cut-off file for a whole one
        import pyarrow

        return pyarrow.CompressedInputStream(file, compression)
    return fsspec.compression.compr[compression](file, mode="rb")


@contextmanager
def open_text(path: Path, progress: OnBytes) -> Iterator[TextIO]:
    """Bytes that don't decode come out as surrogates, so that `check_decoded` can name their line."""
    try:
        with io.BufferedReader(_ReportingFile(path, progress)) as file:
            stream = io.BufferedReader(_decompressed(file, COMPRESSIONS.get(path.suffix.lower())), 1 << 16)
            for magic, what in _NOT_TEXT.items():
                if re.match(magic, stream.peek()):
                    raise UserError(f"{path} is {what}.")
            yield as_text(stream, "surrogateescape")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Can't read {path}: {reason}.") from error
        raise UserError(f"{path} is damaged or cut off: {first_line(error)} Copy it again.") from error


def check_decoded(text: str, path: Path, first_line_number: int) -> str:
    """Return the text, unless some of its bytes were not Unicode text."""
    if ("\0" in text or not is_unicode(text)) and (match := _UNDECODED.search(text)):
        line = first_line_number + text.count("\n", 0, match.start())
        raise UserError(
            f"{path}, line {line}: the byte 0x{ord(match[0]) & 0xFF:02x} is not UTF-8 text. "
            "Save the file as UTF-8; from Windows' encoding, `iconv -f cp1252 -t utf-8` does it."
        )
    return text


def is_unicode(text: str) -> bool:
    """Whether the text has no lone surrogate, which a tokenizer can't take."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            nested = {field.name: restore for field in batch.schema if (restore := _restorer(field))}
            for row in batch.to_pylist():
                number += 1
                yield f"{name}, row {number}", row | {key: _apply(nested[key], row[key]) for key in nested}
    except (OSError, pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{name} is damaged or cut off: {first_line(error)} Copy it again.") from error


def _apply(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _restorer(field: Any, of_tools: bool = False) -> Restore | None:
    """What undoes Arrow's way of storing a field. None if its values are right as they are."""
    from pyarrow import types

    kind, of_tools = field.type, of_tools or field.name in ("tools", "functions", "tool_calls")
    # A release of pyarrow that doesn't know the type keeps its name in the metadata.
    if getattr(kind, "extension_name", "") == "arrow.json" or b"arrow.json" in (field.metadata or {}).values():
        return lambda text: _from_json(text, field.name)
    if types.is_struct(kind):  # each object has the keys of all, with null for those that it lacked
        inner = {name: _restorer(kind.field(name), of_tools) for name in _keys_in_order(field, of_tools)}
        return lambda values: {key: _apply(each, values[key]) for key, each in inner.items() if values[key] is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_field, of_tools)
        return lambda pairs: {str(key): _apply(item, value) for key, value in pairs}
    if hasattr(kind, "value_field") and (item := _restorer(kind.value_field, of_tools)):
        return lambda values: [_apply(item, value) for value in values]
    return _date_as_text if types.is_timestamp(kind) or types.is_date(kind) else None


def _keys_in_order(field: Any, of_tools: bool) -> list[str]:
    """pyarrow sorts the keys of Python's objects. Templates print tools as JSON, so theirs get the usual order back."""
    keys = [child.name for child in field.type]
    if of_tools and keys == sorted(keys) and field.name not in ("properties", "arguments"):
        keys.sort(key=lambda key: _USUAL_ORDER.index(key) if key in _USUAL_ORDER else len(_USUAL_ORDER))
    return keys


def _from_json(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text  # as `datasets` reads it
    # `datasets` stores a text that happens to be JSON as it is, such as the answer `1.50` or a tool's result.
    are_parts = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    is_structure = are_parts and all(item.keys() & {"type", "role", "from"} for item in value)
    return text if name in _TEXT_FIELDS and not isinstance(value, str) and not is_structure else value


def _date_as_text(value: datetime.date) -> str:
    """Arrow's JSON reader takes text such as 2024-07-26 for a time."""
    return value.isoformat().removesuffix("T00:00:00")
