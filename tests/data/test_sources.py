import json

import datasets
import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import source_problems
from nemo_kd.data.sources.finding import find_sources
from nemo_kd.errors import UserError
from tests.data.helpers import by_id, counted, jsonl


@pytest.fixture
def read(prepare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda path: counted(by_id(prepare(path, teacher=None)))


def rows(*ids):
    return [{"input_ids": [0, index]} for index in ids]


def test_folders_and_globs(read, prepare, tmp_path):
    for index, name in enumerate(["a.jsonl", "b.JSON", "sub/c.jsonl", ".hidden/d.jsonl", "README.md", "e.png"], 1):
        jsonl(tmp_path / "é [1]" / name, rows(index))
    (tmp_path / "é [1]" / "sub" / "loop").symlink_to(tmp_path / "é [1]")
    assert read("é [1]") == [1, 2, 3]
    assert "1 file in no known format skipped" in prepare("é [1]", teacher=None).summary()
    assert read("é [1]/*.jsonl") == [1]
    assert read(tmp_path / "*" / "s?b" / "*.jsonl") == [3]


def test_a_path_that_exists_is_not_a_glob(read, tmp_path):
    jsonl(tmp_path / "a1.jsonl", rows(1))
    assert read("a[1].jsonl") == [1]
    jsonl(tmp_path / "a[1].jsonl", rows(2))
    assert read("a[1].jsonl") == [2]


def test_a_folder_of_splits_is_not_all_trained_on(read, tmp_path):
    jsonl(tmp_path / "set" / "train-0.jsonl", rows(1))
    jsonl(tmp_path / "set" / "test-0.jsonl", rows(2))
    with pytest.raises(UserError, match="look like different splits"):
        read("set")
    assert read("set/**/*train*") == [1]
    assert read("set/*") == [2, 1]


def test_all_missing_data_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "data" / "corpus.jsonl", [])
    (tmp_path / "half.bin").touch()
    (tmp_path / "empty").mkdir()
    config = DataConfig(path=["data/corpus", "data/*.txt", "half", "gone/a.jsonl"], val_path="empty")
    expected = ["Did you mean corpus.jsonl?", "matches no file", "half.idx doesn't exist", "doesn't exist", "no data"]
    assert all(part in problem.text for part, problem in zip(expected, source_problems(config), strict=True))


def test_a_dataset_saved_to_disk(read, tmp_path):
    splits = {"test": datasets.Dataset.from_list(rows(9)), "train": datasets.Dataset.from_list(rows(1, 2, 3))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "saved")["train"].map(dict)  # leaves a cache file beside the shards
    assert read("saved") == [1, 2, 3]
    assert read("saved/test") == [9]
    datasets.DatasetDict(splits | {"test": splits["test"].select([])}).save_to_disk(tmp_path / "no_test")
    assert read("no_test") == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("owner/set-v1.0", ("owner/set-v1.0", None, "train")),
        ("hf://datasets/owner/set:en@test[:10%]", ("owner/set", "en", "test[:10%]")),
        ("hf://set@validation", ("set", None, "validation")),
    ],
)
def test_names_on_the_hub(name, parts):
    (found,) = find_sources("data.path", name)
    assert (found.id.repository, found.id.subset, found.split) == parts


def test_a_dataset_by_name(read, tmp_path, monkeypatch):
    jsonl(tmp_path / "hub" / "owner" / "set" / "train.jsonl", rows(1, 2, 3))
    jsonl(tmp_path / "hub" / "owner" / "set" / "test.jsonl", rows(9))
    load = datasets.load_dataset

    def load_from_folder(name, subset, **options):
        return load(str(tmp_path / "hub" / name), subset, **options, cache_dir=tmp_path / "datasets")

    monkeypatch.setattr(datasets, "load_dataset", load_from_folder)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read("owner/set") == [1, 2, 3]
    assert read("owner/set@train[1:]") == [2, 3]
    assert read("owner/set@test") == [9]
    with pytest.raises(UserError, match=r"doesn't load as a Hugging Face dataset: .*split"):
        read("owner/set@dev")


@pytest.mark.container
def test_a_dataset_that_a_later_release_saved(read, tmp_path):
    datasets.Dataset.from_list([row | {"turns": [{"role": "user"}]} for row in rows(1, 2)]).save_to_disk(
        tmp_path / "saved"
    )
    file, lists = tmp_path / "saved/dataset_info.json", {"input_ids": {"dtype": "int32", "_type": "Value"}}
    info, lists["turns"] = json.loads(file.read_text()), {"role": {"dtype": "string", "_type": "Value"}}
    info["features"] |= {name: {"feature": item, "_type": "List"} for name, item in lists.items()}
    file.write_text(json.dumps(info))
    assert read("saved") == [1, 2]
