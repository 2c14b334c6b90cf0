from pathlib import Path

import numpy as np
import pytest

from nemo_kd.errors import UserError
from tests.data.helpers import by_id, counted

pytestmark = pytest.mark.stack

DOCUMENTS = [[[5, 6, 7], [8, 9]], [[]], [[10, 11, 12, 13]], [[14, 300]]]


def write_pair(prefix, dtype=np.uint16, documents=DOCUMENTS):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for sentences in documents:
        builder.add_document([token for sentence in sentences for token in sentence], list(map(len, sentences)))
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
@pytest.mark.parametrize("name", ["web.v1", "web.v1.bin", "web.v1.idx", "web*", "."])
def test_a_pair_is_read_in_place(prepare, tmp_path, dtype, name):
    write_pair(tmp_path / "web.v1", dtype)
    data = prepare(tmp_path / name, teacher=None, seq_length=6, pack=True)
    assert counted(by_id(data)) == [6, 7, 8, 9, 11, 12, 13, 300]
    assert [sample["tokens"].tolist() for sample in by_id(data)] == [[5, 6, 7, 8, 9, 10], [11, 12, 13, 14, 300, 0]]
    assert [sample["position_ids"].tolist() for sample in by_id(data)] == [[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 1, 2]]
    assert not list(tmp_path.glob(".cache/data/*/tokens"))


def test_ids_beyond_the_vocabulary_are_refused(prepare, tmp_path):
    prefix = write_pair(tmp_path / "web")
    assert len(prepare(prefix, teacher=None, vocab_size=301).train.by_id) == 1
    with pytest.raises(UserError, match=r"web\.bin, token 10: the id 300 is beyond the models' vocabulary of 300"):
        prepare(prefix, teacher=None, vocab_size=300)
    with pytest.raises(UserError, match="the id -3 is negative"):
        prepare(write_pair(tmp_path / "negative", np.int32, [[[1, -3]]]), teacher=None)


@pytest.mark.parametrize(("suffix", "keep"), [(".bin", -2), (".bin", 0), (".idx", -8), (".idx", 5)])
def test_a_cut_off_file_is_named(prepare, tmp_path, suffix, keep):
    path = write_pair(tmp_path / "web").with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(UserError, match=f"web{suffix} (has|is cut off)"):
        prepare(tmp_path / "web", teacher=None)


def test_many_shards_hold_few_files_open(prepare, tmp_path):
    for index in range(300):
        write_pair(tmp_path / f"{index:03}", documents=[[[0, index]]])
    before = len(list(Path("/dev/fd").iterdir()))
    data = prepare(tmp_path / "*.bin", teacher=None)
    assert counted(by_id(data)) == list(range(300))
    assert len(list(Path("/dev/fd").iterdir())) < before + 200
