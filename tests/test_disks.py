"""Commands on a file system of their own: an empty mount point, as `docker -v` gives, and a disk that fills up."""

import shutil

import pytest

from nemo_kd import convert, prepare, prune
from nemo_kd.checkpoints import open_model
from nemo_kd.files.owned import files_in
from tests.tiny import tiny_hf


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog.\n" * 20)
    return tiny_hf(tmp_path / "model", hidden_size=128), tmp_path / "a.txt"


@pytest.fixture
def full_disk(small_disk):
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - 150_000))
    return small_disk


def write(command, inputs, destination, to):
    cut = ["--hidden-size", "96", "--refit-tokens", "1024", "--data", str(inputs[1])]
    return command.main([str(inputs[0]), str(destination), "--to", to, *cut * (command is prune)])


@pytest.mark.parametrize("command", [convert, prune])
def test_an_empty_mount_point_is_filled(inputs, small_disk, command):
    assert write(command, inputs, small_disk, "nemo") == 0
    assert open_model(small_disk).format == "nemo" and not list(small_disk.glob(".*"))


@pytest.mark.parametrize(("command", "to"), [(convert, "nemo"), (convert, "megatron"), (prune, "hf")])
def test_a_full_destination_is_named_and_nothing_is_left_on_it(inputs, full_disk, capsys, command, to):
    assert write(command, inputs, full_disk / "out", to) == 2
    assert f"Can't write {full_disk}/out, and nothing of it was kept. The disk that" in capsys.readouterr().err
    assert files_in(full_disk) == ["filler"]


@pytest.mark.parametrize(("part", "keys"), [("pruning", ["student.prune.hidden_size=96"]), ("weights", [])])
def test_a_full_cache_is_named_with_its_key(inputs, full_disk, capsys, part, keys):
    models = [f"teacher.path={inputs[0]}", f"student.path={inputs[0]}", f"data.path={inputs[1]}"]
    assert (
        prepare.main([*models, *keys, *["student.prune.refit_tokens=1024"] * bool(keys), f"cache_dir={full_disk}"]) == 2
    )
    message = capsys.readouterr().err
    assert f"The disk that holds {full_disk / part} is full" in message and "Set cache_dir" in message
    assert not [name for name in files_in(full_disk / part) if not name.startswith(".hashes")]
