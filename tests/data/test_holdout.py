"""No validation row is trained on, however the data holds it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_kd.data.batching.holdout import Division, Split, UsableRows
from nemo_kd.errors import UserError
from tests.data.helpers import answers, by_id, counted, jsonl, numbered, prose, store, turns

ROWS = numbered([4] * 300)


def sides(data):
    return set(counted(by_id(data))), set(counted(data.val))


def test_a_validation_file_in_the_training_folder_is_not_trained_on(prepare, tmp_path):
    jsonl(tmp_path / "d/more.jsonl", ROWS[50:])
    data = prepare(tmp_path / "d", val_path=jsonl(tmp_path / "d/val.jsonl", ROWS[:50]))
    trained, validated = sides(data)
    assert (len(trained), len(validated), trained & validated) == (750, 150, set())
    assert "50 row(s) are validation rows too, and are not trained on" in data.summary()


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_a_validation_row_is_known_in_another_file_and_format(prepare, tokenizer, tmp_path, kind):
    rows = [{"text": f"<{n}>"} if kind == "text" else {"prompt": "a", "completion": f"<{n}>"} for n in range(40)]
    data = prepare(store(tmp_path / "all.csv", rows), val_path=store(tmp_path / "val.parquet", rows[10:20]))
    trained = tokenizer.decode(counted(by_id(data)))
    assert [n for n in range(40) if f"<{n}>" not in trained] == list(range(10, 20))


@pytest.mark.parametrize("text_is", ["path", "val_path"])
@pytest.mark.parametrize(("start", "end"), [([], []), ([0], []), ([], [1]), ([0], [1])])
def test_a_validation_row_is_known_as_text_and_as_tokens(prepare, tokenizer, tmp_path, text_is, start, end):
    def file(key, count):
        texts = [f"the <{number}>" for number in range(count)]
        ids = (start + tokenizer.encode(text, add_special_tokens=False) + end for text in texts)
        rows = [{"text": text} for text in texts] if key == text_is else [{"input_ids": each} for each in ids]
        return jsonl(tmp_path / f"{key}.jsonl", rows)

    trained = tokenizer.decode(counted(by_id(prepare(file("path", 30), val_path=file("val_path", 5)))))
    assert [number for number in range(30) if f"<{number}>" not in trained] == [0, 1, 2, 3, 4]


def test_a_source_of_validation_rows_alone_is_refused(prepare, tmp_path):
    with pytest.raises(UserError, match=r"Every row of .*a\.jsonl is a validation row"):
        prepare(jsonl(tmp_path / "a.jsonl", ROWS[:5]), val_path=jsonl(tmp_path / "b.jsonl", ROWS))


def test_validating_on_the_training_data_itself_is_labelled(prepare, tmp_path):
    data = prepare(path := jsonl(tmp_path / "a.jsonl", ROWS), val_path=path)
    assert data.validates_on_training_data and "Validation, on the training data itself" in data.summary()


def test_a_rows_side_follows_from_its_content_alone(prepare, tmp_path):
    _, held_out = sides(prepare(jsonl(tmp_path / "a.jsonl", ROWS), val_fraction=0.1))
    assert len(held_out) / 900 == pytest.approx(0.1, abs=0.04)
    twice = random.Random(0).sample(ROWS * 2, 600)
    files = [jsonl(tmp_path / "b.jsonl", twice[:250]), jsonl(tmp_path / "c.jsonl", twice[250:])]
    trained, validated = sides(prepare(files, val_fraction=0.1))
    assert validated == held_out and not trained & validated
    assert held_out < sides(prepare(tmp_path / "a.jsonl", val_fraction=0.2))[1]


def test_the_turns_of_a_conversation_stay_together(prepare, tokenizer, tmp_path):
    def conversation(number):
        return {"messages": turns(*[("user", "a"), ("assistant", f"{number}.")] * 3)}

    keys = {"val_fraction": 0.2, "seq_length": 128}
    data = prepare(jsonl(tmp_path / "a.jsonl", map(conversation, range(100))), split_turns=True, **keys)
    trained, validated = (
        {text for each in part for text in answers(each, tokenizer)} for part in (by_id(data), data.val)
    )
    assert len(validated) > 10 and len(trained | validated) == 100 and not trained & validated


def test_a_passage_is_held_out_of_every_copy_of_a_document(prepare, tokenizer, tmp_path):
    text = " ".join(f"{prose(3, number)} <{number}>" for number in range(1000))
    data = prepare(jsonl(tmp_path / "a.jsonl", [{"text": text}] * 2), val_fraction=0.1)
    trained, validated = (tokenizer.decode(counted(part)) for part in (by_id(data), data.val))
    held_out = [number for number in range(1000) if f"<{number}>" in validated]
    assert len(held_out) > 50 and not any(f"<{number}>" in trained for number in held_out)


def test_a_run_that_has_begun_keeps_its_split(prepare, tmp_path):
    first = prepare(path := jsonl(tmp_path / "a.jsonl", ROWS), val_fraction=0.1)
    resumed = prepare(path, val_fraction=0.3, begun=first.split)
    assert sides(resumed) == sides(first) and resumed.fingerprint == first.fingerprint


def test_what_a_run_has_trained_on_is_not_validated_on_later(prepare, tmp_path):
    first = prepare(path := jsonl(tmp_path / "a.jsonl", ROWS[:200]))
    trained, validated = sides(prepare(path, val_path=jsonl(tmp_path / "b.jsonl", ROWS[150:]), begun=first.split))
    assert trained == sides(first)[0] and len(validated) == 300 and not trained & validated


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.integers(2, 100_000), min_size=2, max_size=40), st.floats(1e-6, 0.999), st.booleans())
def test_documents_are_divided_into_two_parts_that_share_no_token(lengths, fraction, by_content):
    offsets = np.cumsum([0, *lengths])
    keys = np.random.default_rng(lengths).integers(2**64, size=len(lengths), dtype=np.uint64)
    arrays = {"offsets": SimpleNamespace(values=offsets), "keys": SimpleNamespace(values=keys)}
    corpus = SimpleNamespace(manifest=SimpleNamespace(has_labels=False), size=offsets[-1], **arrays)
    corpus.lengths = lambda: np.diff(offsets)
    division = Division({"a": UsableRows(corpus, np.arange(len(lengths)))}, {}, Split(fraction, by_content))
    held_out, rest = division.held_out["a"], division.trained["a"]
    assert (np.diff([0, *held_out.ravel(), offsets[-1]]) >= 0).all()
    assert min(np.diff(held_out).sum(), np.diff(rest).sum()) >= 2
    assert np.diff(held_out).sum() + np.diff(rest).sum() == offsets[-1]
