"""Tokenizing that takes more than one job."""

import pytest

from nemo_kd.data.corpus import building, storage
from tests.data.helpers import by_id, counted, jsonl, prose


def documents(folder):
    (folder / "a.txt").write_text(prose(40_000))
    jsonl(folder / "b.jsonl", [{"text": prose(900 + row) * bool(row % 5)} for row in range(60)])
    (folder / "c.txt").write_text(prose(50_000))


def conversations(folder):
    for name in "abc":
        jsonl(folder / f"{name}.jsonl", [{"prompt": prose(400), "completion": f"{name}{row}"} for row in range(90)])


@pytest.mark.parametrize("write", [documents, conversations])
@pytest.mark.parametrize("harmed", [False, True])
def test_it_goes_on_where_it_stopped(prepare, tmp_path, monkeypatch, write, harmed):
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
        write(tmp_path / name)
    monkeypatch.setattr(building, "_BATCH_PER_CORE", 200)
    monkeypatch.setattr(building, "SAVE_SECONDS", 0)
    add, written, allowed = storage.CorpusWriter.add, [], [10**6]

    def counting(*arguments, **options):
        if len(written) == allowed[0]:
            raise KeyboardInterrupt
        written.append(add(*arguments, **options))

    monkeypatch.setattr(storage.CorpusWriter, "add", counting)
    whole = prepare(tmp_path / "whole", seq_length=4096)
    pieces, jobs = len(written), 0
    written.clear()
    while True:
        allowed[0], jobs = len(written) + pieces // 7, jobs + 1
        try:
            resumed = prepare(tmp_path / "broken", seq_length=4096)
            break
        except KeyboardInterrupt:
            if harmed and jobs == 2:
                next(tmp_path.glob(".cache/data/.*.partial/tokens")).write_bytes(b"1234")

    assert 7 <= jobs <= 14
    assert counted(by_id(resumed)) == counted(by_id(whole)) and resumed.fingerprint == whole.fingerprint
    assert resumed.summary().replace("broken", "whole") == whole.summary()
    last = len(whole.train.by_id) - 1
    assert [place.replace("/broken/", "/whole/") for place in resumed.sequences.places(last)] == whole.sequences.places(
        last
    )


def test_a_cache_entry_that_lost_a_file_is_made_again(prepare, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    expected = counted(by_id(prepare(path)))
    files = list(tmp_path.glob(".cache/data/*/*"))
    assert len(files) > 8
    for file in files:
        file.unlink()
        assert counted(by_id(prepare(path))) == expected
