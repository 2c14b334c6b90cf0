"""Opening a data file as text, with progress, and with errors that name the file and the line."""

import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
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
