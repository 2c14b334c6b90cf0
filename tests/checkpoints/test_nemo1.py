"""NeMo 1 can't be installed beside NeMo 2, so these archives are built by hand, with the configs that it ships."""

import io
import tarfile

import pytest
import sentencepiece
import torch
import transformers
import yaml
import zarr

from nemo_kd.architecture.dialects import nemo1
from nemo_kd.checkpoints import open_model
from nemo_kd.checkpoints.formats.nemo1 import open_model_config
from nemo_kd.checkpoints.names import flatten
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Span, Stored
from nemo_kd.checkpoints.storage.torch_file import read_torch_file
from nemo_kd.errors import UserError
from tests.checkpoints.helpers import assert_same, run_convert, writable_copy

CONFIG = """
nemo_version: 1.23.0
precision: bf16-mixed
tensor_model_parallel_size: 8
pipeline_model_parallel_size: 3
encoder_seq_length: 32
max_position_embeddings: ${.encoder_seq_length}
cpu_offloading_num_layers: ${sum:${.num_layers},-1}
num_layers: 4
hidden_size: 32
ffn_hidden_size: 48
num_attention_heads: 4
kv_channels: null
normalization: rmsnorm
layernorm_epsilon: 1e-5
activation: fast-swiglu
position_embedding_type: rope
override_vocab_size: 100
tokenizer:
  library: sentencepiece
  type: null
"""


def unpacked(source, folder, edit=lambda state: state):
    """A Megatron-LM checkpoint's shards, as NeMo 1 files them."""
    for file in source.rglob("model_optim_rng.pt"):
        tp, pp = file.parent.name.split("_")[2:]
        stored = flatten(read_torch_file(Span.of(file))["model"])
        state = {f"model.{key}": value.load() for key, value in stored if isinstance(value, Stored)}
        (folder / f"tp_rank_{tp}_pp_rank_{pp}").mkdir(parents=True)
        torch.save(edit(state), folder / f"tp_rank_{tp}_pp_rank_{pp}/model_weights.ckpt")
    (folder / "model_config.yaml").write_text(CONFIG)
    return folder


def packed(folder, mode="w", root="."):
    with tarfile.open(folder.with_suffix(".nemo"), mode) as archive:
        archive.add(folder, root)
    return folder.with_suffix(".nemo")


@pytest.mark.parametrize("packing", [None, ("w", "."), ("w:gz", "."), ("w", "llama")])
def test_per_rank_files(upstream, tmp_path, packing):
    source = upstream / "megatron_core_llama_tp2_pp2"
    folder = unpacked(source, tmp_path / "model")
    model = open_model(packed(folder, *packing) if packing else folder)
    assert_same(model, open_model(source))
    assert (model.format, model.tokenizer_dir, model.layout.tp, model.layout.pp) == ("nemo1", None, 2, 2)


def test_nemos_own_layers_keep_gate_and_up_apart(upstream, tmp_path):
    def as_nemo(state):
        state = {key.replace("_norm.", "_layernorm."): value for key, value in state.items()}
        for key in [key for key in state if "dense_h_to_4h" in key]:
            state[key], state[key.replace("_4h", "_4h_2")] = state[key].chunk(2)
        return state

    source = upstream / "megatron_legacy_reward_tp2_pp2"
    assert_same(open_model(unpacked(source, tmp_path / "model", as_nemo)), open_model(source))


@pytest.mark.parametrize("backend", ["torch_dist", "zarr"])
def test_distributed_weights(upstream, tmp_path, backend):
    source, weights = upstream / "megatron_dist_llama", tmp_path / "model/model_weights"
    if backend == "torch_dist":
        writable_copy(source / "iter_0000010", weights)
    else:
        for key, tensor in read_chunked(CheckpointFiles.of(source / "iter_0000010"))[0].items():
            whole, chunks = tensor.unstack(0)[()].load().numpy(), tensor.chunks[0].shape
            zarr.array(whole, store=str(weights / f"model.{key}"), chunks=chunks, compressor=None)
        (weights / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    (tmp_path / "model/model_config.yaml").write_text(CONFIG + "rotary_base: 500000\n")
    assert_same(open_model(weights), open_model(source))
    assert_same(open_model(packed(tmp_path / "model")), open_model(source))


def test_a_config_that_nemo_saved_needs_no_more_keys(upstream, tmp_path, caplog):
    model = open_model(upstream / "megatron_core_llama_tp2_pp2")
    assert_same(open_model(unpacked(model.path, tmp_path / "model")), model)
    assert not caplog.text


def test_the_sentencepiece_model_in_an_archive_reaches_hugging_face(upstream, tmp_path):
    folder = unpacked(upstream / "megatron_core_llama_tp2_pp2", tmp_path / "model")
    lines = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"]
    with (folder / "0a1b_tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=60, model_type="bpe", minloglevel=2
        )
    (folder / "model_config.yaml").write_text(CONFIG + "  model: nemo:0a1b_tokenizer.model\n")
    assert run_convert(packed(folder), tmp_path / "hf", "--to", "hf") == 0
    expected = sentencepiece.SentencePieceProcessor(model_file=str(folder / "0a1b_tokenizer.model")).encode(lines[0])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(lines[0]).input_ids == expected


@pytest.mark.parametrize("member", ["../escaped", "absolute", "link"])
def test_archive_members_stay_inside(upstream, tmp_path, cache_dir, member):
    archive = packed(unpacked(upstream / "megatron_core_llama_tp2_pp2", tmp_path / "model"))
    entry = tarfile.TarInfo(str(tmp_path / "escaped") if member == "absolute" else member)
    if member == "link":
        entry.type, entry.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(archive, "a") as opened:
        opened.addfile(entry, io.BytesIO())
    with pytest.raises(UserError, match="outside the archive"):
        open_model(archive)
    assert not [*tmp_path.rglob("escaped"), *cache_dir.rglob("escaped")]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_off_archive_is_named(upstream, tmp_path, mode):
    archive = packed(unpacked(upstream / "megatron_core_llama_tp2_pp2", tmp_path / "model"), mode)
    archive.write_bytes(archive.read_bytes()[:100_000])
    with pytest.raises(UserError, match=r"model\.nemo is cut off"):
        open_model(archive)


SWIGLU = {"activation": "silu", "gated_linear_unit": True, "normalization": "RMSNorm", "add_bias_linear": False}
SHIPPED = {
    "megatron_llama_config": SWIGLU | {"max_positions": 4096, "layernorm_epsilon": 1e-5, "kv_channels": None},
    "megatron_qwen2_config": SWIGLU | {"add_qkv_bias": True, "rotary_base": 5e6, "vocab_size": 151936},
    "megatron_gpt_config": {"activation": "gelu_tanh", "position_embedding_type": "learned_absolute"},
    "launcher_mixtral_8x7b": SWIGLU | {"num_moe_experts": 8, "moe_router_topk": 2, "num_query_groups": 8},
    "launcher_llama3_1_8b": SWIGLU | {"share_embeddings_and_output_weights": False, "ffn_hidden_size": 14336},
    "launcher_nemotron_4b": {
        "activation": "squared_relu",
        "gated_linear_unit": False,
        "normalization": "LayerNorm",
        "layernorm_zero_centered_gamma": True,
        "rotary_percent": 0.5,
        "kv_channels": 128,
    },
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_configs_that_nemo_ships(shared_data, name):
    with open_model_config(shared_data / f"nemo1/{name}.yaml") as config:
        fields = nemo1.read_config(config)
    assert {key: fields.get(key) for key in SHIPPED[name]} == SHIPPED[name]
    assert bool(fields.get("rope_scaling")) == ("llama3_1" in name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None, "num_attention_heads": "???"}, "lacks hidden_size, num_attention_heads"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ({"transformer_block_type": "post_ln"}, "transformer_block_type='post_ln'"),
        ({"mcore_customization_config": {"parallel_attention": True}}, "parallel_attention=True"),
        ({"name": "megatron_falcon_gpt"}, "name='megatron_falcon_gpt'"),
        ({"activation": "mish"}, "activation='mish'. The supported values"),
        ({"num_layers": "four"}, "num_layers='four'. It must be a number"),
        ({"num_layers": "${model.depth}"}, "num_layers can't be resolved"),
        ({"num_layers": "${oc.env:DEPTH,4}"}, "num_layers=.*must be a number"),
        ({"ffn_hidden_size": 64}, r"linear_fc1.weight has the shape \[96, 32\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(upstream, tmp_path, changes, message):
    folder = unpacked(upstream / "megatron_core_llama_tp2_pp2", tmp_path / "model")
    (folder / "model_config.yaml").write_text(yaml.safe_dump(yaml.safe_load(CONFIG) | changes))
    with pytest.raises(UserError, match=message):
        open_model(folder)


@pytest.mark.parametrize("precision", ["16", "bf16-mixed"])
def test_precision_belongs_to_the_run(upstream, tmp_path, precision):
    source = upstream / "megatron_core_llama_tp2_pp2"
    folder = unpacked(source, tmp_path / "model")
    (folder / "model_config.yaml").write_text(CONFIG.replace("bf16-mixed", precision), encoding="utf-16")
    assert_same(open_model(folder), open_model(source))
