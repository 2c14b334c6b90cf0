"""From a file's bytes to text, whatever its compression, Unicode encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from nemo_kd.data.tokenizer import first_line
from nemo_kd.errors import UserError

Progress = Callable[[int], object]
"""Told how many more bytes of the input have been read."""

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_HEAD = 4096
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    rb"(?s:.{257})ustar[\x00 ]": "a tar archive. Unpack it and name the folder",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")


def _zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": _zstd,
}


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, progress: Progress) -> None:
        super().__init__(path)
        self._progress = progress

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        self._progress(count)
        return count


@contextmanager
def open_text(path: Path, progress: Progress) -> Iterator[TextIO]:
    """Bytes that don't decode come out as surrogates, so that `check_decoded` can name their line."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(io.BufferedReader(_ReportingFile(path, progress), 1 << 16))
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, file.peek(_HEAD)):
                    file = io.BufferedReader(stack.enter_context(decompress(file)), 1 << 16)
                    break
            head = file.peek(_HEAD)[:_HEAD]
            for magic, what in _NOT_TEXT.items():
                if re.match(magic, head):
                    raise UserError(f"{path} is {what}.")
            yield stack.enter_context(io.TextIOWrapper(file, _encoding(head), "surrogateescape"))
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Can't read {path}: {reason}.") from error
        raise UserError(f"{path} is damaged or cut off: {first_line(error)} Copy it again.") from error


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: its spaces and line ends put zeros on one side.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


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
