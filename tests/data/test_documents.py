from collections import Counter

import pytest

from nemo_kd.data import load_tokenizer
from tests.data.helpers import by_id, counted, jsonl, prose, save_tokenizer


@pytest.mark.parametrize("style", ["bytes", "metaspace", "legacy"])
def test_a_long_file_gives_the_ids_of_one_call(prepare, tmp_path, style):
    folder, text = save_tokenizer(tmp_path / "tokenizer", style), prose(70_000)
    (tmp_path / "a.txt").write_text(text, "utf-8")
    data = prepare(tmp_path / "a.txt", teacher=folder, seq_length=4096)
    assert [0, *counted(by_id(data))] == [*load_tokenizer(folder).encode(text), 1]


def test_text_with_no_spaces_gives_the_ids_of_one_call(prepare, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(text := "日本語。" * 9000, "utf-8")
    assert [0, *counted(by_id(prepare(tmp_path / "a.txt", seq_length=4096)))] == [*tokenizer.encode(text), 1]


def test_start_and_end_tokens_are_not_doubled(prepare, tmp_path):
    plain, framed = (jsonl(tmp_path / f"{len(text)}.jsonl", [{"text": text}]) for text in ("sea", "<s>sea</s>"))
    assert prepare(plain).fingerprint == prepare(framed).fingerprint


@pytest.mark.parametrize("seq_length", [1, 7, 64])
def test_packing_restarts_at_each_document_and_counts_the_same(prepare, tmp_path, seq_length):
    path = jsonl(tmp_path / "a.jsonl", [{"text": prose(1 + index % 9, index) + "."} for index in range(30)])
    unpacked, packed = (by_id(prepare(path, seq_length=seq_length, pack=pack)) for pack in (False, True))
    for one, other in zip(unpacked, packed, strict=True):
        assert all((one[name] == other[name]).all() for name in ("tokens", "labels", "loss_mask"))
        assert one["position_ids"].tolist() == list(range(seq_length))
    for sample in packed[:-1]:
        assert ((sample["position_ids"] == 0) == (sample["tokens"] == 0))[1:].all()
        assert ((sample["loss_mask"] == 0) == (sample["tokens"] == 1)).all()


def test_one_document_gives_a_stable_held_out_part(prepare, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text(text := prose(20_000), "utf-8")
    ids = [*tokenizer.encode(text), 1]
    data = prepare(tmp_path / "a.txt", val_fraction=0.1)
    held_out = counted(data.val)
    assert len(held_out) == pytest.approx(len(ids) / 10, rel=0.01)
    assert held_out == counted(prepare(tmp_path / "a.txt", val_fraction=0.1, seed=5, seq_length=50, pack=True).val)
    both = Counter(held_out + counted(by_id(data)))
    assert not both - Counter(ids)
    assert len(ids) - both.total() < 20  # the first token of each passage


def test_many_documents_are_held_out_whole(prepare, tokenizer, tmp_path):
    texts = [f"{index} {prose(10, index)}" for index in range(200)]
    data = prepare(jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), val_fraction=0.05)
    train, val = (tokenizer.decode(counted(part)).split("</s>")[:-1] for part in (by_id(data), data.val))
    assert len(val) == pytest.approx(10, abs=6)  # two standard deviations
    assert sorted(train + val) == sorted(texts)


@pytest.mark.parametrize(("budget", "expected"), [(10, 10), (200, 192)])
def test_validation_keeps_to_its_budget(prepare, tmp_path, budget, expected):
    (tmp_path / "a.txt").write_text(prose(2000), "utf-8")
    assert len(counted(prepare(tmp_path / "a.txt", val_path=tmp_path / "a.txt", val_max_tokens=budget).val)) == expected
