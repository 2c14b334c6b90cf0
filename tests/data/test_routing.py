"""Which of several teachers gets each row."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_kd.config.data import DataConfig
from nemo_kd.config.teachers import NamedTeacherConfig
from nemo_kd.data import prepare_data
from nemo_kd.data.teacher.preparing import TeacherTokens
from nemo_kd.errors import UserError
from tests.data.helpers import AGENT, jsonl, save_tokenizer, store


def prepared(folder, path, teachers, tokenizer=None, **keys):
    """`teachers` has each one's `data`, or its tokenizer's folder."""

    def teacher(given):
        own = {"tokenizer_dir": None if isinstance(given, list) else given, "vocab_size": 1000, "positions": None}
        config = NamedTeacherConfig(path="t", data=list(map(str, given)) if isinstance(given, list) else None)
        return TeacherTokens(config=config, **own, stop_tokens=(), student_stop_tokens=())

    config = DataConfig(
        path=[str(each) for each in np.atleast_1d(path)], **{"seq_length": 16, "val_fraction": 0} | keys
    )
    sizes = {"vocab_size": 1000, "cache_dir": folder / ".cache", "seed": 0}
    named = {name: teacher(given) for name, given in teachers.items()}
    return prepare_data(config, teacher_tokenizer=tokenizer, student_tokenizer=tokenizer, teachers=named, **sizes)


def taught(data):
    """The labels that each teacher gets."""
    found = {}
    for number in range(len(data.sequences)):
        sample = data.sequences[number]
        found.setdefault(data.teacher_of(number), []).extend(sample["labels"][sample["loss_mask"] > 0].tolist())
    return {name: sorted(labels) for name, labels in found.items()}


def row(token, **columns):
    return {"input_ids": [1, token]} | columns


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_name_is_read_as_users_type_it(tmp_path, suffix):
    rows = [
        row(token, **{"Teacher ID": name})
        for token, name in {5: " Math ", 6: "low-code", 7: "LOW CODE", 8: "2.0"}.items()
    ]
    data = prepared(tmp_path, store(tmp_path / f"rows{suffix}", rows), {"2": [], "low_code": [], "math": []}, pack=True)
    assert taught(data) == {"2": [8], "low_code": [6, 7], "math": [5]}
    assert "Taught by low_code: 4 tokens in 1 sequence" in data.summary() and "not trained on" not in data.summary()


def test_a_file_names_the_teacher_of_the_rows_that_name_none(tmp_path):
    first, second = jsonl(tmp_path / "a.jsonl", [row(5), row(6, domain="b")]), jsonl(tmp_path / "b.jsonl", [row(7)])
    blend, teachers = [3, first, 1, second], {"a": [first], "b": [tmp_path / "x/../b.jsonl"]}
    (tmp_path / "x").mkdir()
    plain, renamed = (
        prepared(tmp_path, blend, teachers),
        prepared(tmp_path, blend, teachers, rename={"domain": "teacher_id"}),
    )
    assert taught(plain) == {"a": [5, 6], "b": [7]} and taught(renamed) == {"a": [5], "b": [6, 7]}
    assert plain.training_fingerprint != renamed.training_fingerprint
    assert [plain.teacher_of(plain.train.sample_id(position)) for position in range(40)].count("b") == 10


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 30)), min_size=2, max_size=30), st.booleans())
def test_documents_are_divided_with_no_token_lost_or_moved(tmp_path_factory, tokenizer_dir, tokenizer, documents, pack):
    folder, words = tmp_path_factory.mktemp("documents"), {"a": " the", "b": " mill"}
    documents = [("a", 40), *documents, ("b", 40)]
    file = jsonl(
        folder / "text.jsonl", [{"text": words[name] * count, "teacher_id": name} for name, count in documents]
    )
    keys = {"tokenizer": tokenizer_dir, "pack": pack}
    assert taught(prepared(folder, file, {"a": [], "b": []}, **keys)) == {
        name: sorted(
            token for own, count in documents if own == name for token in [*tokenizer.encode(word * count)[1:], 1]
        )
        for name, word in words.items()
    }
    for name, labels in taught(prepared(folder, file, {"a": [], "b": []}, val_fraction=0.3, **keys)).items():
        assert set(labels) <= {*tokenizer.encode(words[name]), 1}


@pytest.mark.parametrize(
    ("rows", "files", "message"),
    [
        (
            [row(5, teacher_id="a"), row(6, teacher_id="c")],
            {},
            "rows.jsonl, line 2: teacher_id is 'c', and the teachers are a, b",
        ),
        (
            [row(5, teacher_id="a"), row(6, teacher_id=" "), row(7)],
            {},
            "line 2: the row names no teacher, nor do 1 more",
        ),
        ([row(5, teacher_id="a")], {}, "teachers.b has no effect as no row has that teacher_id"),
        ([row(5)], {"a": ["rows.jsonl"], "b": ["rows.jsonl"]}, "is in teachers.a.data too"),
        ([row(5)], {"a": ["other.jsonl"]}, "teachers.a.data=other.jsonl is no entry of data.path"),
    ],
)
def test_a_row_with_no_known_teacher_is_refused(tmp_path, monkeypatch, rows, files, message):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "other.jsonl", rows)
    with pytest.raises(UserError, match=re.escape(message)):
        prepared(tmp_path, jsonl(tmp_path / "rows.jsonl", rows), {"a": [], "b": []} | files)


def test_teachers_with_different_templates_need_a_choice(tmp_path, tokenizer_dir):
    teachers = {"a": tokenizer_dir, "b": save_tokenizer(tmp_path / "b", chat_template=AGENT)}
    file = jsonl(
        tmp_path / "rows.jsonl", [{"prompt": name, "completion": "the", "teacher_id": name} for name in teachers]
    )
    with pytest.raises(UserError, match="The teachers a and b have different chat templates"):
        prepared(tmp_path, file, teachers, tokenizer_dir, seq_length=64)
    assert len(taught(prepared(tmp_path, file, teachers, tokenizer_dir, seq_length=64, chat_template="student"))) == 2
