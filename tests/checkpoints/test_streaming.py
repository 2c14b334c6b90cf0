"""Writers hold few tensors, write the bytes that the libraries would, and flush before they rename."""

import errno
import os
import threading
import weakref
from collections import UserDict
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save

from nemo_kd.checkpoints import Layout, open_model, write_hf, write_megatron, write_nemo
from nemo_kd.checkpoints.storage.safetensors_file import stream_safetensors
from nemo_kd.checkpoints.storage.stored import allocate
from nemo_kd.errors import UserError
from nemo_kd.files.owned import incoming
from tests.checkpoints.helpers import assert_same, random_model, small_architecture

WRITERS = [write_hf, write_nemo, lambda model, folder: write_megatron(model, folder, Layout(tp=2, pp=2))]


def test_streamed_safetensors_are_the_librarys_bytes(tmp_path):
    dtypes = [torch.float16, torch.float32, torch.bfloat16, torch.float64] * 3
    tensors = {f"layers.{n}.weight": torch.randn(3, n + 1).to(dtype).T for n, dtype in enumerate(dtypes)}
    contents = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    stream_safetensors(tmp_path / "file", contents, tensors.items())
    expected = save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": "pt"})
    assert (tmp_path / "file").read_bytes() == expected


@pytest.mark.parametrize("shape", [(0, 3), (5,), (1025, 2049)])
def test_allocated_tensors_are_like_torchs(shape):
    tensor = allocate(shape, torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 64) == (shape, torch.bfloat16, 0)
    assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes


def test_large_tensors_come_back_and_are_stored_once(tmp_path):
    sizes = {"num_layers": 2, "hidden_size": 1024, "ffn_hidden_size": 2048, "vocab_size": 2049}
    model = original = random_model(small_architecture(**sizes), dtype=torch.bfloat16)
    size = sum(tensor.nbytes for tensor in model.tensors.values())
    for step, write in enumerate(WRITERS):
        write(model, folder := tmp_path / str(step))
        assert sum(file.stat().st_size for file in folder.rglob("*")) < 1.1 * size
        assert_same(model := open_model(folder), original)


@pytest.mark.parametrize("write", WRITERS)
def test_a_writer_holds_three_tensors_at_most(tmp_path, write):
    alive, counts = weakref.WeakSet(), []

    class Watched(UserDict):
        def __getitem__(self, name):
            tensor = self.data[name].clone()
            alive.add(tensor.untyped_storage())
            counts.append(len(alive))
            return tensor

    model = random_model()
    write(replace(model, tensors=Watched(model.tensors)), tmp_path / "out")
    assert len(counts) == len(model.tensors) and max(counts) <= 3


@pytest.mark.parametrize("write", WRITERS)
def test_every_file_is_flushed_whole_before_the_folder_appears(tmp_path, monkeypatch, write):
    flushed = set()

    def note(descriptor):
        if not (tmp_path / "out").exists():
            flushed.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    monkeypatch.setattr(os, "fsync", note)
    with incoming(tmp_path / "out") as new:
        write(random_model(), new.folder)
    files = [file.stat() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert files and {(file.st_ino, file.st_size) for file in files} <= flushed


def test_a_failure_that_only_an_early_flush_sees_leaves_nothing(tmp_path, monkeypatch):
    failed = threading.Event()

    def fail_once(descriptor):
        if not failed.is_set() and os.fstat(descriptor).st_size == len(b"values"):
            failed.set()
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(UserError, match="is full"), incoming(tmp_path / "out") as new:
        (new.folder / "weights").write_bytes(b"values")
        assert failed.wait(60)
    assert not list(tmp_path.iterdir())
