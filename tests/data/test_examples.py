import numpy as np
import pytest

from nemo_kd.data import blank_sample
from nemo_kd.errors import UserError
from tests.data.helpers import by_id, counted, jsonl, numbered

LENGTHS = np.random.default_rng(0).integers(2, 40, 200)


def test_a_tokenized_row_is_one_sample_with_nothing_added(prepare, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 140_000, 8], "labels": [5, -100, 140_000, 8]}])
    data = prepare(path, teacher=None, seq_length=6)
    assert (len(data.train.by_id), len(data.val), data.tokenizer_dir) == (1, 0, None)
    assert {name: values.tolist() for name, values in data.train[0].items()} == {
        "tokens": [5, 6, 140_000, 8, 0, 0],
        "labels": [0, 140_000, 8, 0, 0, 0],
        "loss_mask": [0, 1, 1, 0, 0, 0],
        "position_ids": [0, 1, 2, 3, 4, 5],
    }
    assert data.example() == "5 6 ⟦140000 8⟧"
    assert all(values.dtype == data.train[0][name].dtype for name, values in blank_sample(6).items())
    assert counted([blank_sample(6)]) == []


def test_a_rows_own_masks_apply(prepare, tmp_path):
    row = {"input_ids": [9, 4, 5, 6, 9], "attention_mask": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1]}
    assert prepare(jsonl(tmp_path / "a.jsonl", [row]), teacher=None).example() == "4 5 ⟦6⟧"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 50]}, "the id 50 is beyond the models' vocabulary of 50"),
        ({"input_ids": [1, 2], "labels": [1, 50]}, "the id 50 is beyond"),
        ({"input_ids": [1, -1]}, "the id -1 is negative"),
        ({"input_ids": [1, 2**32 + 1]}, "input_ids is .* whole numbers"),
        ({"input_ids": [1, 2.5]}, "input_ids is .* whole numbers"),
        ({"input_ids": [[1, 2], [3]]}, "input_ids is .* flat list"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 entries"),
        ({"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, -100]}, "labels are input_ids shifted"),
    ],
)
def test_bad_ids_are_refused(prepare, tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: {message}"):
        prepare(jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 49]}, row]), teacher=None, vocab_size=50)


def test_rows_that_lose_their_answer_are_dropped_and_counted(prepare, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("nemo_kd.data.prepared.log.handlers", [caplog.handler])
    rows = [{"input_ids": list(range(10)), "labels": [-100] * start + list(range(start, 10))} for start in (4, 5, 9)]
    path = jsonl(tmp_path / "a.jsonl", rows)
    data = prepare(path, teacher=None, seq_length=4, accept_lost="length")
    assert counted(by_id(data)) == [4]
    for message in (data.summary(), caplog.text):
        assert "1 row truncated" in message
        assert "2 rows dropped, because data.seq_length=4 cuts off the whole answer" in message
    with pytest.raises(UserError, match=r"No row .* 3 rows dropped.* Raise data\.seq_length"):
        prepare(path, teacher=None, seq_length=3)


@pytest.mark.parametrize(("length", "allowed"), [(None, 2), (2048, 100)], ids=["default", "given"])
@pytest.mark.parametrize("answer_starts", [1, 2060], ids=["truncated", "dropped"])
def test_too_many_long_examples_stop_the_run(prepare, tmp_path, length, allowed, answer_starts):
    def prepared(long, **keys):
        ids = [7] * 2100
        row = {"input_ids": ids, "labels": [-100] * answer_starts + ids[answer_starts:]}
        path = jsonl(tmp_path / f"{long}.jsonl", [row] * long + numbered([5] * (200 - long)))
        return prepare(path, teacher=None, seq_length=length, **keys)

    assert len(prepared(allowed).train.by_id) >= 200 - allowed
    with pytest.raises(UserError, match=rf"off {allowed + 1} of 200 examples.* data\.seq_length=2112 fits them all"):
        prepared(allowed + 1)
    assert f"{allowed + 1} rows" in prepared(allowed + 1, accept_lost="length").summary()


def contexts(samples):
    """Each counted token, with the tokens that it may attend to."""
    return sorted(
        (int(sample["labels"][at]), sample["tokens"][at - sample["position_ids"][at] : at + 1].tolist())
        for sample in samples
        for at in np.flatnonzero(sample["loss_mask"])
    )


def test_packed_examples_see_and_count_what_they_do_alone(prepare, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", numbered(LENGTHS))
    keys = {"teacher": None, "seq_length": 32, "val_fraction": 0.2, "val_max_tokens": 400}
    alone, packed = (prepare(path, pack=pack, **keys) for pack in (False, True))
    assert contexts(by_id(packed)) == contexts(by_id(alone))
    assert contexts(packed.val) == contexts(alone.val)
    assert sum((sample["tokens"] > 0).sum() for sample in by_id(packed)) > 0.95 * 32 * len(packed.train.by_id)
    assert 400 - 32 < sum((sample["tokens"] > 0).sum() for sample in packed.val) <= 400


def test_each_token_counts_once_in_training_or_validation(prepare, tmp_path):
    rows = numbered(LENGTHS)
    data = prepare(jsonl(tmp_path / "a.jsonl", rows), teacher=None, val_fraction=0.1)
    assert len(data.val) == pytest.approx(20, abs=8)  # two standard deviations
    assert sorted(counted(by_id(data)) + counted(data.val)) == [token for row in rows for token in row["input_ids"][1:]]
