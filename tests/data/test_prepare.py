import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data.batching.samples import shuffled
from nemo_kd.data.corpus import building
from nemo_kd.errors import UserError
from tests.data.helpers import CHATML, by_id, counted, jsonl, numbered, prose, save_tokenizer
from tests.permissions import umask


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffling_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_the_seed_picks_only_the_order(prepare, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", numbered([5] * 60))
    one, again, other = (prepare(path, teacher=None, seed=seed, pack=True, seq_length=10) for seed in (1, 1, 2))
    order = [one.train.sample_id(position) for position in range(60)]
    assert sorted(order[:30]) == sorted(order[30:]) == list(range(30))
    assert order[:30] != order[30:]
    assert order == [again.train.sample_id(position) for position in range(60)]
    assert order != [other.train.sample_id(position) for position in range(60)]
    assert counted(by_id(one)) == counted(by_id(other))
    assert one.fingerprint == other.fingerprint
    assert counted([one.train[10**15]]) == counted([other.train.by_id[one.train.sample_id(10**15)]])


def test_weights_hold_over_any_stretch(prepare, tmp_path):
    a, b, c = (jsonl(tmp_path / f"{size}.jsonl", numbered([3] * size)) for size in (10, 20, 50))
    train = prepare([0.7, a, "0.2", b, 0.1, c], teacher=None).train
    ids = [train.sample_id(position) for position in range(500)]
    for count in range(500):
        assert sum(index < 10 for index in ids[:count]) == pytest.approx(0.7 * count, abs=1)
        assert sum(index >= 30 for index in ids[:count]) == pytest.approx(0.1 * count, abs=1)
    assert sorted(index for index in ids if index >= 30) == list(range(30, 80))
    unweighted = prepare([a, b, c], teacher=None).train
    assert sorted(map(unweighted.sample_id, range(80))) == list(range(80))


def test_text_and_chat_blend(prepare, tmp_path):
    text = jsonl(tmp_path / "a.jsonl", [{"text": prose(50, index)} for index in range(20)])
    chat = jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": str(index)} for index in range(20)])
    data = prepare([3, text, 1, chat], val_fraction=0.1)
    starts_a_turn = [sample["tokens"][0] == 2 for sample in map(data.train.__getitem__, range(40))]
    assert sum(starts_a_turn) == 10
    assert sum(sample["tokens"][0] == 2 for sample in data.val) == 2 < len(data.val)
    assert "(weight 0.75): 20 rows of text" in data.summary()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": [0.7, "a", "b"]}, "a weight before every path"),
        ({"path": ["a", 0.7, "b", 0.3]}, "a weight before every path"),
        ({"path": [0, "a", 1, "b"]}, "the weight 0"),
        ({"val_path": []}, "data.val_path=[] has an empty path"),
        ({"val_path": "a", "val_fraction": 0.2}, "no effect"),
        ({"completion_column": "a"}, "needs data.prompt_column"),
    ],
)
def test_mistakes_in_the_keys(keys, message):
    (problem,) = DataConfig(**keys).problems()
    assert message in problem.text


def test_simultaneous_jobs_tokenize_once_and_write_nothing_beside_the_input(prepare, tmp_path, monkeypatch):
    path = jsonl(tmp_path / "input" / "a.jsonl", [{"text": prose(5000)}])
    calls, encode = [], building.encode_segments
    monkeypatch.setattr(building, "encode_segments", lambda *arguments: calls.append(encode(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: prepare(path, seed=seed, seq_length=8 + seed), range(4)))
    assert len(calls) == 1
    assert all(counted(by_id(data)) == counted(by_id(results[0])) for data in results)
    assert list(path.parent.iterdir()) == [path]


def test_the_fingerprint_follows_content_and_settings(prepare, tmp_path):
    rows = [{"prompt": "a", "completion": str(index)} for index in range(4)]
    path = jsonl(tmp_path / "a.jsonl", rows)
    first = prepare(path).fingerprint
    assert prepare(jsonl(tmp_path / "moved" / "b.json", rows), global_batch_size=3).fingerprint == first
    changes = [{"pack": True}, {"seq_length": 63}, {"val_fraction": 0.3}, {"val_path": path}]
    changes += [{"chat_template": "x" + CHATML}, {"teacher": save_tokenizer(tmp_path / "other", "metaspace")}]
    others = [prepare(path, **change).fingerprint for change in changes]
    others.append(prepare(jsonl(path, rows[:3])).fingerprint)
    assert len({first, *others}) == 1 + len(others)


def test_a_file_that_is_edited_with_its_size_and_time_kept_is_read_again(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_kd.files.hashing._SETTLED_SECONDS", 0)  # so that its hash is remembered
    path = jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}])
    before = path.stat()
    assert counted(by_id(prepare(path))) == [2, 3]
    with path.open("r+") as file:
        file.write('{"input_ids": [1, 8, 9]}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counted(by_id(prepare(path))) == [8, 9]


@pytest.mark.parametrize(("mode", "others"), [(0o600, 0o000), (0o640, 0o050), (0o644, 0o055)])
def test_the_cache_is_no_more_readable_than_the_data(prepare, tmp_path, mode, others):
    path = jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": str(index)} for index in range(20)])
    path.chmod(mode)
    with umask(0o022):
        prepare(path, pack=True, val_fraction=0.2)
    assert {file.parent.stat().st_mode & 0o077 for file in tmp_path.glob(".cache/data/*/tokens")} == {others}


def test_prepared_data_pickles_small(prepare, tmp_path):
    data = prepare(jsonl(tmp_path / "a.jsonl", numbered([50] * 1000)), teacher=None, pack=True, val_fraction=0.1)
    expected = counted([data.train[7], *data.val])
    pickled = pickle.dumps(data)
    assert len(pickled) < 5000
    copy = pickle.loads(pickled)
    assert counted([copy.train[7], *copy.val]) == expected


def test_text_needs_a_tokenizer(prepare, tmp_path):
    with pytest.raises(UserError, match=r"data\.tokenizer is not set"):
        prepare(jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), teacher=None)


def test_the_example_cannot_drive_the_terminal(prepare, tmp_path):
    assert prepare(jsonl(tmp_path / "a.jsonl", [{"text": "a\x1b[2J"}])).example() == "<s>⟦a\\x1b[2J</s>⟧"


def test_the_package_imports_nothing_heavy():
    code = "import sys, nemo_kd.data; print({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
