import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pytest
from pyarrow import feather, parquet

from nemo_kd.data.sources import readers
from nemo_kd.errors import UserError
from tests.data.helpers import by_id, counted, jsonl, prose

TEXTS = ['One café, "quoted"; 日本語', "Two\nlines\u2028and\ta tab", "007"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def arrow(write):
    file = io.BytesIO()
    write(pyarrow.Table.from_pylist(ROWS), file)
    return file.getvalue()


SAVED = {
    "clean.jsonl": LINES.encode(),
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    **{f"{name}.jsonl": LINES.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "blank.jsonl": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "unended.jsonl": LINES.strip().encode(),
    "UPPER.JSONL": LINES.encode(),
    "lines.json": LINES.encode(),
    "lines.txt": LINES.encode(),
    "no_extension": LINES.encode(),
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "a.jsonl.GZ": gzip.compress(LINES.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": table().encode(),
    "excel.csv": ("sep=;\n" + table(";") + ";\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": ("Export\n\n" + table(header=("ID", " Text "))).encode(),
    "a.tsv": table("\t").encode("utf-16"),
    "a.parquet": arrow(parquet.write_table),
    "a.arrow": arrow(feather.write_feather),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(prepare, tokenizer, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert tokenizer.decode(counted(by_id(prepare(tmp_path / name)))) == "".join(f"{text}</s>" for text in TEXTS)


@pytest.mark.parametrize("name", ["clean.jsonl", "array.json", "array.jsonl", "strings.json", "indented.json"])
def test_rows_may_span_blocks(tmp_path, monkeypatch, name):
    (tmp_path / name).write_bytes(SAVED[name])
    whole = list(readers.read_rows(tmp_path / name, int, bool))
    for block in range(1, 12):
        monkeypatch.setattr(readers, "_BLOCK", block)
        assert list(readers.read_rows(tmp_path / name, int, bool)) == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_one_document(prepare, tokenizer, tmp_path, encoding):
    text = "  Indented " + prose(100)
    (tmp_path / "a.TXT").write_text(f"\n \n{text}\n\n", encoding, newline="\r\n")
    assert tokenizer.decode(counted(by_id(prepare(tmp_path / "a.TXT")))) == text + "</s>"


@pytest.mark.parametrize("content", ["text\na, b\n", 'id, text\n1, "a, b"\n'])
def test_typed_tables(prepare, tokenizer, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert tokenizer.decode(counted(by_id(prepare(tmp_path / "a.csv")))) == "a, b</s>"


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", "text")
    return file.getvalue()


GOOD = b'{"text": "a"}\n\n'
BROKEN = {
    "cut.jsonl": (GOOD + b'{"text": "b\n' + GOOD, "line 3: .* not valid JSON"),
    "open.jsonl": (GOOD + b'{"text": "b"\n' + GOOD, "line 3: .* not valid JSON"),
    "deep.jsonl": (GOOD + b'{"text": ' + b"[" * 100_000, "line 3: .* not valid JSON"),
    "cut.json": (b'[{"text": "a"},\n{"text": "b"}', "line 2: .* ends inside the array"),
    "type.jsonl": (GOOD + b'{"text": ["b"]}', "line 3: text is .* must be text"),
    "key.jsonl": (GOOD + b'{"txt": "b"}', "line 3: the columns .*txt.* data.text_column"),
    "number.jsonl": (GOOD + b"5", "line 3: the row is 5"),
    "lists.jsonl": (b'["q", "a"]\n["q", "a"]\n', "line 2: the row is a list of strings"),
    "half.jsonl": (GOOD + b'{"text": "\\ud83d"}', "line 3: text holds half"),
    "mixed.jsonl": (GOOD + b'{"input_ids": [1, 2]}', "line 3 is a row of input_ids, but .* line 1"),
    "latin.jsonl": (GOOD + '{"text": "é"}'.encode("cp1252"), "line 3: the byte 0xe9 is not UTF-8"),
    "latin.txt": ("a\nb\né".encode("cp1252"), "line 3: the byte 0xe9 is not UTF-8"),
    "cells.csv": (b'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells"),
    "quote.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: the row's quotes"),
    "unknown.csv": (b"body,kind\na,text\nb,code\n", "line 2: the columns .*body.* no known shape"),
    "twice.csv": (b"text,text\na,b\n", "line 1: two columns"),
    "cut.jsonl.gz": (gzip.compress(GOOD * 100)[:-12], "cut off"),
    "cut.jsonl.zst": (SAVED["a.jsonl.zst"][:-12], "cut off"),
    "cut.parquet": (SAVED["a.parquet"][:-20], "cut off"),
    "misnamed.jsonl": (gzip.compress(GOOD), "is compressed. End its name in .gz"),
    "a.zip": (zipped(), "zip archive"),
    "pointer.jsonl": (b"version https://git-lfs.example/spec/v1\n", "Git LFS pointer"),
    "empty.txt": (b"\n", "is empty"),
    "empty.csv": (b"text\n", "is empty"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_by_file_and_line(prepare, tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare(tmp_path / name)
    assert not list((tmp_path / ".cache").glob("*/*.partial"))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.csv", "text\n")])
def test_a_row_past_the_limit_is_refused_unread(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(readers, "MAX_ROW_CHARACTERS", 300_000)
    (tmp_path / name).write_text(start + "a" * 5_000_000)
    read = []
    with pytest.raises(UserError, match="line 2: the row is longer than 300,000 characters"):
        list(readers.read_rows(tmp_path / name, read.append, bool))
    assert sum(read) < 500_000


def test_empty_rows_are_counted(prepare, tmp_path):
    data = prepare(jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": " "}, {"text": None}]))
    assert "3 rows of text" in data.summary()
    assert "2 rows dropped for being empty" in data.summary()
