"""Someone else's files run no code, and broken ones are named."""

import contextlib
import io
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from nemo_kd.checkpoints import (
    Layout,
    check_pickles,
    is_quantized,
    open_model,
    sharded_weights,
    write_megatron,
    write_nemo,
)
from nemo_kd.errors import UserError
from tests.checkpoints.helpers import assert_same, edit_ranks, random_model, run_convert, writable_copy


class Touches:
    """An ordinary unpickler creates this file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def payload(tmp_path):
    yield Touches(tmp_path / "ran")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def nemo(tmp_path):
    write_nemo(random_model(), tmp_path / "nemo")
    return tmp_path / "nemo"


def test_an_unknown_class_is_inert_in_args_and_refused_elsewhere(tmp_path, payload):
    write_megatron(random_model(), tmp_path / "ranks", Layout())
    edit_ranks(tmp_path / "ranks", lambda content: vars(content["args"]).update(callback=payload))
    assert run_convert(tmp_path / "ranks", tmp_path / "clean") == 0
    assert_same(open_model(tmp_path / "clean"), random_model())

    edit_ranks(tmp_path / "clean", lambda content: content["model"].update(extra=payload))
    with pytest.raises(UserError, match=r"model_optim_rng\.pt refers to .* not on the allow-list"):
        open_model(tmp_path / "clean")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file(llama, tmp_path, payload, zipped):
    folder = writable_copy(llama, tmp_path / "copy")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": payload}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(UserError, match="allow-list"):
        open_model(folder)


@pytest.mark.parametrize("file", ["common.pt", ".metadata"])
def test_the_pickles_of_a_distributed_checkpoint(nemo, payload, file):
    check_pickles(nemo / "weights")
    with (nemo / "weights" / file).open("wb") as stream:
        (torch.save if file == "common.pt" else pickle.dump)({"loops": payload}, stream)
    for use in (check_pickles, open_model):
        with pytest.raises(UserError, match=f"{file} refers to"):
            use(nemo / "weights")


@pytest.mark.parametrize("place", ["side_part", "extra_state", "inside_extra_state"])
def test_what_we_skip_but_megatron_would_run_never_reaches_it(nemo, tmp_path, payload, place):
    if place == "side_part":
        torch.save({"hyper_parameters": payload}, nemo / "weights/common.pt")
    else:
        nested = torch.tensor(list(pickle.dumps(payload)), dtype=torch.uint8)  # as Transformer Engine stores it
        torch.save([payload if place == "extra_state" else nested], entry := io.BytesIO())
        metadata = torch.distributed.checkpoint.FileSystemReader(nemo / "weights").read_metadata()
        info = next(info for index, info in metadata.storage_data.items() if "_extra_state" in index.fqn)
        info.relative_path, info.offset, info.length = "__0_1.distcp", 0, entry.tell()
        (nemo / "weights/__0_1.distcp").write_bytes(entry.getvalue())
        (nemo / "weights/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(UserError, match="allow-list"):
        check_pickles(nemo / "weights")
    copy = sharded_weights(open_model(nemo), tmp_path / "cache")
    assert copy != nemo
    check_pickles(copy / "weights")


def test_modelopts_state_is_data(nemo, payload):
    (nemo / "weights/modelopt_state").mkdir()
    for mode in ("kd_loss", "quantize"):
        state = {"modelopt_state_dict": [(mode, {"config": payload})], "modelopt_version": "0.37.0"}
        torch.save(state, nemo / "weights/modelopt_state/common.pt")
        with pytest.raises(UserError, match="allow-list"):
            check_pickles(nemo / "weights", with_modelopt_state=True)
        with pytest.raises(UserError, match="allow-list") if mode == "quantize" else contextlib.nullcontext():
            assert not is_quantized(open_model(nemo))


def test_the_context_is_data(nemo, payload):
    file = nemo / "context/model.yaml"
    file.write_text(file.read_text() + f"optim: !!python/object/apply:os.mkdir ['{payload.path}']\n")
    assert_same(open_model(nemo), random_model())
    file.write_text(file.read_text().replace("base.GPTConfig", "gemma.GemmaConfig"))
    with pytest.raises(UserError, match="GemmaConfig, which isn't supported"):
        open_model(nemo)


@pytest.mark.parametrize("damage", ["missing", "cut", "empty"])
@pytest.mark.parametrize(
    "shard",
    [
        "hf_llama/model.safetensors",
        "nemo2_llama/weights/__0_1.distcp",
        "nemo2_llama/weights/.metadata",
        "megatron_dist_llama/iter_0000010/__2_1.distcp",
        "megatron_dist_llama/iter_0000010/common.pt",
        "megatron_core_llama_tp2_pp2/iter_0000010/mp_rank_01_001/model_optim_rng.pt",
        "megatron_core_reward_tp2_pp1/iter_0000010/mp_rank_00/model_optim_rng.pt",
    ],
)
def test_a_missing_or_cut_off_shard_is_named(upstream, tmp_path, capsys, shard, damage):
    name, file = shard.split("/")[0], tmp_path / shard
    writable_copy(upstream / name, tmp_path / name)
    if damage == "missing":
        shutil.rmtree(file.parent) if "mp_rank" in shard else file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-100] if damage == "cut" else b"")
    assert run_convert(tmp_path / name, tmp_path / "out") == 2
    assert shard.split("/", 1)[1] in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
