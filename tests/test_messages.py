"""What a job's processes send each other is read only if one of them wrote it."""

import pickle

import pytest
import torch

from nemo_kd.errors import RunError
from nemo_kd.processes import team
from nemo_kd.processes.placement import LOOPBACK, Task
from nemo_kd.processes.secret import VARIABLE, Secret
from tests.ranks import run_ranks
from tests.training_runs import free_port


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_a_message_opens_only_with_its_secret_and_its_label():
    secret = Secret()
    sealed = secret.seal(b"text", "first")
    assert secret.open(sealed, "first") == b"text" and b"text" not in sealed
    for opener, message, label in [(Secret(), sealed, "first"), (secret, sealed, "second"), (secret, b"", "first")]:
        with pytest.raises(RunError, match="didn't come from this job"):
            opener.open(message, label)


def test_a_secret_passes_through_a_private_file_or_a_variable(tmp_path, monkeypatch):
    with (secret := Secret()).left_in([tmp_path / "absent", tmp_path]) as files:
        assert Secret.from_files(files) == secret
        files[0].chmod(0o644)
        assert Secret.from_files(files) is None
    assert not list(tmp_path.iterdir()) and Secret.from_variable("salt") is None
    monkeypatch.setenv(VARIABLE, "words")
    assert Secret.from_variable("salt") == Secret.from_variable("salt") != Secret.from_variable("another job's")


def test_a_plain_pickle_in_the_store_is_loaded_by_no_task(tmp_path):
    task = Task(launcher="srun", index=0, count=1, nodes=1, host=LOOPBACK, port=free_port())
    first = team.Team(task)
    for key in ("events/1", "starts/1"):
        first._store.set(key, pickle.dumps(Touch(tmp_path / "loaded")))
    with pytest.raises(RunError, match="didn't come from this job"):
        list(first.events())
    with first.secret.left_in([tmp_path]) as files:
        assert team._opened_start(first._store, 1, {"files": list(map(str, files)), "salt": ""}) is None
    first.dismiss(0)
    assert not (tmp_path / "loaded").exists()


def _broadcast(file):
    from torch.distributed import distributed_c10d

    torch.distributed.broadcast_object_list(sent := [torch.distributed.get_rank()])
    if not torch.distributed.get_rank():
        distributed_c10d._pickler = pickle.Pickler
    try:
        torch.distributed.broadcast_object_list([Touch(file)])
    except RunError:
        return sent, "refused"
    return sent, None


@pytest.mark.stack
@pytest.mark.container
def test_a_plain_pickle_in_a_collective_is_loaded_by_no_rank(tmp_path):
    assert run_ranks(_broadcast, 2, tmp_path / "loaded") == [([0], None), ([0], "refused")]
    assert not (tmp_path / "loaded").exists()
