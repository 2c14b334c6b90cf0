import itertools
import logging
from types import SimpleNamespace

import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import load_tokenizer, prepare_data
from tests.data.helpers import marked, save_tokenizer, store


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tokenizer(tokenizer_dir):
    return load_tokenizer(tokenizer_dir)


@pytest.fixture
def prepare(tokenizer_dir, tmp_path):
    def prepare(path, *, teacher=tokenizer_dir, student=None, vocab_size=200_000, seed=0, answer_room=0, **keys):
        begun, keys = keys.pop("begun", None), {"seq_length": 64, "val_fraction": 0} | keys | {"path": path}
        for key in keys.keys() & {"path", "val_path"}:
            value = keys[key]
            is_list = isinstance(value, list)
            keys[key] = (
                [item if isinstance(item, int | float) else str(item) for item in value] if is_list else str(value)
            )
        return prepare_data(
            DataConfig(**keys),
            teacher_tokenizer=teacher,
            student_tokenizer=student,
            vocab_size=vocab_size,
            cache_dir=tmp_path / ".cache",
            seed=seed,
            begun=begun,
            answer_room=answer_room,
        )

    return prepare


@pytest.fixture
def show(prepare, tmp_path, monkeypatch):
    """Prepares rows, and gives their samples as text, the warnings and the summary."""
    numbers, warnings = itertools.count(), []
    for logger in map(logging.getLogger, ("nemo_kd.data.prepared", "nemo_kd.data.notices")):
        monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))

    def show(*rows, suffix=".jsonl", **keys):
        warnings.clear()
        data = prepare(store(tmp_path / f"{next(numbers)}{suffix}", rows), **{"seq_length": 1024} | keys)
        texts = [
            text.replace("<|im_start|>", "|").replace("<|im_end|>", "$").replace("$\n", "$") for text in marked(data)
        ]
        texts = [text.replace("$⟧\n", "$⟧") for text in texts]
        return SimpleNamespace(texts=texts, warnings="\n".join(warnings), summary=data.summary(), data=data)

    return show
