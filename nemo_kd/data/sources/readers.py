"""One reader for each file format. All stream, and say where each row came from."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol, TextIO

from nemo_kd.data.sources.decoding import COMPRESSIONS, OnBytes, arrow_rows, check_decoded, ignore_progress, open_text
from nemo_kd.errors import UserError, first_line

MAX_ROW_CHARACTERS = 64_000_000
_BLOCK = 1 << 18
_ARROW_ROWS = 256
_GAP = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks

PlacedRow = tuple[str, Any]
"""A place, such as `a.jsonl, line 3`, and a dict of columns, a string, or an iterator over one long text."""


class IsHeader(Protocol):
    def __call__(self, cells: list[str], *, of_prompts: bool = False) -> bool: ...


Reader = Callable[[Path, OnBytes, IsHeader], Iterator[PlacedRow]]


class TableRow(dict[str, str]):
    """A row whose every value is text."""


def data_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_rows(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    return READERS.get(data_suffix(path), _read_text)(path, progress, is_header)


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is longer than {MAX_ROW_CHARACTERS:,} characters. Split it into several rows.")


def _read_text(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    """The whole file is one document, unless its first line shows that it holds JSON rows."""
    with open_text(path, ignore_progress) as file:
        head = file.read(_BLOCK)
    opening = re.match(r'\s*(?:\[\s*)?(\{\s*"[^\n]*)', head)
    if opening and is_header(re.findall(r'"(\w+)"\s*:', opening[1])):
        yield from _read_json(path, progress, is_header)
    else:
        yield str(path), _text_blocks(path, progress)


def _text_blocks(path: Path, progress: OnBytes) -> Iterator[str]:
    """The text, without the blank lines before it and the white space after it."""
    line, held, started = 1, "", False
    with open_text(path, progress) as file:
        while block := check_decoded(file.read(_BLOCK), path, line):
            line += block.count("\n")
            held += block
            if not (text := held.rstrip()):
                continue
            held = held[len(text) :]
            yield text if started else text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
            started = True


class _JsonStream:
    """Parses one value at a time, so that a huge array needs no more memory than JSON lines do.

    The streaming libraries know no line numbers, and refuse the `NaN` that Python writes for an empty cell.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        block = self._file.read(min(max(_BLOCK, 3 * len(rest)), MAX_ROW_CHARACTERS + 1 - len(rest)))
        self._text, self._at = rest + check_decoded(block, self._path, self._line + rest.count("\n")), 0
        return bool(block)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that isn't white space; empty at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap
            self._advance(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def row(self) -> PlacedRow:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so a fault before a line end isn't one that more text can mend.
                final = self._text.find("\n", error.pos) >= 0
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not final and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise too_long(self.place) from None
                if final or not self._read_more():
                    where = "" if line == self._line else f" on line {line}"
                    raise self.broken(error.msg.removesuffix(" at").removesuffix(" starting") + where) from None
            except (RecursionError, ValueError) as error:
                raise self.broken(first_line(error).rstrip(".")) from None
            else:
                place = self.place
                self._advance(end)
                return place, value

    def broken(self, reason: str) -> UserError:
        return UserError(f"{self.place}: the row is not valid JSON ({reason}). Mend or remove it.")


def _read_json(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    """JSON lines, an array, or indented objects one after another, under either extension."""
    with open_text(path, progress) as file:
        stream = _JsonStream(file, path)
        arrays = 0
        while stream.peek():
            if not stream.take("["):
                yield stream.row()
                stream.take(",")
                continue
            arrays += 1
            if arrays > 1 and stream.peek() == '"':
                raise UserError(
                    f"{stream.place}: the row is a list of strings. Make it an object, to name its columns."
                )
            while not stream.take("]"):
                yield stream.row()
                if not stream.take(",") and stream.peek() != "]":
                    raise stream.broken("Expecting ',' or ']'" if stream.peek() else "the file ends inside the array")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := file.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield check_decoded(line, path, number)


def _read_table(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, progress) as file:
        lines = _lines(file, path)
        top = list(itertools.islice(lines, 20))
        if not "".join(top).strip():
            return
        skipped, delimiter = _find_header(top, "\t,;|" if data_suffix(path) == ".tsv" else ",;\t|", is_header)
        spaced = f"{delimiter} " in top[skipped]
        if delimiter not in top[skipped]:
            delimiter = "\x1f"  # in a table of one column, commas are text
        table = csv.reader(
            itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )
        header: list[str] = []
        while True:
            place = f"{path}, line {skipped + table.line_num + 1}"
            try:
                cells = next(table, None)
            except csv.Error as error:
                raise UserError(
                    f"{place}: the row's quotes don't match, or a cell is too long ({error}). Double each inner quote."
                ) from None
            if cells is None:
                return
            if not header:
                header = cells
                if twice := next((name for name in header if name.strip() and header.count(name) > 1), None):
                    raise UserError(f"{place}: two columns are called {twice!r}. Rename one.")
            elif cells != header and any(cell.strip() for cell in cells):
                if len(cells) < len(header) - header.count("") or any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{place}: the row has {len(cells)} cells and the header has {len(header)}. "
                        f"Put quotes around text that holds {delimiter!r} or a line break."
                    )
                yield place, TableRow(zip(header, cells, strict=False))


def _find_header(top: list[str], delimiters: str, is_header: IsHeader) -> tuple[int, str]:
    """The header's line, past any title, and the delimiter that makes it one."""

    def split(line: str, delimiter: str) -> list[str]:
        return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if cell]

    widest = dict.fromkeys(delimiters, 0)
    for number, line in enumerate(top):
        # Right above a header, a word such as "Question" is a title.
        below = next((line for line in top[number + 1 :] if line.strip().strip(delimiters)), "")
        is_title = any(is_header(split(below, delimiter)) for delimiter in delimiters)
        for delimiter in delimiters:
            cells = split(line, delimiter)
            # Below a line that is as wide, this is a row that happens to hold a word such as "text".
            if is_header(cells, of_prompts=not is_title) and widest[delimiter] < max(len(cells), 2):
                return number, delimiter
            widest[delimiter] = max(widest[delimiter], len(cells))
    number = next(number for number, line in enumerate(top) if line.strip())
    return number, max(delimiters, key=top[number].count)


def _read_parquet(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    def batches() -> Iterator[Any]:
        from pyarrow import parquet

        with parquet.ParquetFile(path, buffer_size=1 << 20) as file:
            size = path.stat().st_size
            for batch in file.iter_batches(_ARROW_ROWS):
                progress(size * len(batch) // max(file.metadata.num_rows, 1))
                yield batch

    return arrow_rows(str(path), batches())


def _read_arrow(path: Path, progress: OnBytes, is_header: IsHeader) -> Iterator[PlacedRow]:
    def batches() -> Iterator[Any]:
        import pyarrow

        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                whole = map(reader.get_batch, range(reader.num_record_batches))
            else:
                whole = pyarrow.ipc.open_stream(file)
            for batch in whole:
                progress(batch.nbytes)
                yield from (batch.slice(start, _ARROW_ROWS) for start in range(0, len(batch), _ARROW_ROWS))

    return arrow_rows(str(path), batches())


READERS: dict[str, Reader] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), _read_text),
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_table),
    ".parquet": _read_parquet,
    ".arrow": _read_arrow,
}
