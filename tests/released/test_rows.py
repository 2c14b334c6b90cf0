"""A run or a recording belongs to its data's tokens, so there has to be a way to those that a release made."""

import json

import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import prepare_data
from nemo_kd.data.batching.holdout import Split
from tests.data.helpers import jsonl
from tests.released.releases import TEMPLATES, rows_of


@pytest.mark.parametrize("template", TEMPLATES)
def test_rows_give_the_tokens_of_the_release_unaided_or_with_the_keys_in_the_manual(release, tmp_path, template):
    tokenizer, stored = release / template, json.loads((release / f"{template}.json").read_text())

    def fingerprint(file, keys):
        inputs = {"teacher_tokenizer": tokenizer, "student_tokenizer": None, "vocab_size": 1000, "seed": 0}
        config, begun = DataConfig(path=file, **keys), Split(0.01, by_content=False)
        return prepare_data(config, cache_dir=tmp_path / "cache", begun=begun, **inputs).fingerprint

    for number, (row, keys) in enumerate(rows_of(release.name)):
        file, expected = str(jsonl(tmp_path / f"{number}.jsonl", [row] * 3)), stored[json.dumps(row)]
        assert fingerprint(file, keys) == expected, row
        assert not keys or fingerprint(file, {}) != expected, row
