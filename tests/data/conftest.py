import pytest

from nemo_kd.config.data import DataConfig
from nemo_kd.data import load_tokenizer, prepare_data
from tests.data.helpers import save_tokenizer


@pytest.fixture(scope="session")
def tokenizer_dir(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tokenizer(tokenizer_dir):
    return load_tokenizer(tokenizer_dir)


@pytest.fixture
def prepare(tokenizer_dir, tmp_path):
    def prepare(path, *, teacher=tokenizer_dir, student=None, vocab_size=200_000, seed=0, **keys):
        keys = {"seq_length": 64, "val_fraction": 0} | keys | {"path": path}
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
        )

    return prepare
