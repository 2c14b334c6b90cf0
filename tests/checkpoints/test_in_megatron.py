"""What we write, in real Megatron-Core models on real ranks. A wrong split also round-trips, but not in the outputs."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from nemo_kd.checkpoints import (
    Layout,
    check_pickles,
    open_model,
    sharded_weights,
    write_megatron,
    write_nemo,
    write_nemo_context,
)
from nemo_kd.checkpoints.formats.megatron import rank_folder
from nemo_kd.checkpoints.per_rank import Coordinates
from tests import tiny
from tests.checkpoints.helpers import (
    LANGUAGE_MODELS,
    REWARD_MODELS,
    TOKENS,
    assert_same,
    hf_logits,
    load_rank,
    random_model,
    small_architecture,
)
from tests.conftest import SHARED_DATA
from tests.ranks import run_ranks
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack

RANKS = 4
LAYOUTS = {
    "tp1": Layout(names="local"),
    "tp2": Layout(tp=2, names="local"),
    "tp4": Layout(tp=4, names="local"),
    "pp4": Layout(pp=4, names="local"),
    "tp2_pp2": Layout(tp=2, pp=2, names="local"),
    "tp2_pp2_vpp2": Layout(tp=2, pp=2, vpp=2, names="local"),
    "pp2_ep2": Layout(pp=2, ep=2, names="local"),
    "tp2_ep2": Layout(tp=2, ep=2, names="local"),
}
FAMILIES = [family for family in tiny.FAMILIES if family not in ("llama", "mamba2")]
# Each case is a model, a layout and a format. One model's cases form a chain: each is made from the one before.
CASES = [
    *((name, layout, "ranks") for name in LANGUAGE_MODELS + REWARD_MODELS for layout in ("tp1", "pp4", "tp2_pp2_vpp2")),
    *((name, "tp2_pp2", "nemo") for name in LANGUAGE_MODELS),
    *(("llama", layout, "ranks") for layout in ("tp1", "tp2", "tp4")),
    *((family, "tp2_pp2", "ranks") for family in FAMILIES if family not in tiny.BEYOND_MEGATRON_LM),
    *((family, "tp2_pp2", "nemo") for family in FAMILIES),
    *((family, layout, "ranks") for family in ("mixtral", "qwen3_moe") for layout in ("pp2_ep2", "tp2_ep2")),
    ("mixtral", "tp2_ep2", "nemo"),
]
SAVED_BY_MEGATRON = [("gpt2", "tp2_pp2", "nemo"), ("mixtral", "tp2_ep2", "nemo"), ("gemma3_text", "tp2_pp2", "nemo")]
BERT = small_architecture(
    num_query_groups=4,
    normalization="LayerNorm",
    activation="gelu",
    gated_linear_unit=False,
    add_bias_linear=True,
    position_embedding_type="learned_absolute",
    share_embeddings_and_output_weights=True,
)


def _start(layout):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    vpp = layout.vpp if layout.vpp > 1 else None
    parallel_state.initialize_model_parallel(layout.tp, layout.pp, vpp, expert_model_parallel_size=layout.ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return Coordinates(
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_expert_model_parallel_rank(),
    )


def _config(architecture, layout):
    from nemo_kd.modeling.layers import local_layer_spec
    from nemo_kd.modeling.spec import nemo_config

    return nemo_config(
        architecture,
        vocab_size=128 * layout.tp,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        expert_model_parallel_size=layout.ep,
        pipeline_dtype=torch.float32,
        parallel_output=False,
        transformer_layer_spec=local_layer_spec,
    )


def _forward(chunks, layout, rank, call):
    """Stage after stage. Every rank ends with the last one's output."""
    from megatron.core import parallel_state

    group, output = parallel_state.get_pipeline_model_parallel_group(), [None]
    for chunk in chunks:
        for stage in range(layout.pp):
            if stage == rank.pp:
                chunk.set_input_tensor(output[0])
                with torch.no_grad():
                    output = [call(chunk.eval())]
            torch.distributed.broadcast_object_list(output, group=group, group_src=stage)
    return output[0]


def _language_model(folder, layout, rank, tokens, save):
    from megatron.core import dist_checkpointing

    model, device = open_model(folder), torch.cuda.current_device()
    config = _config(model.architecture, layout)
    if model.format == "megatron":
        saved = load_rank(model.path / rank_folder(rank, layout) / "model_optim_rng.pt")
        config.vocab_size = saved["args"].padded_vocab_size
    stages = range(layout.vpp) if layout.vpp > 1 else [None]
    chunks = [config.configure_model(None, vp_stage=stage).to(device) for stage in stages]
    head = {}
    for stage, chunk in zip(stages, chunks, strict=True):
        if model.format == "megatron":
            state = saved["model" if stage is None else f"model{stage}"]
            head = state.pop("pooler_head", {})
        else:
            loaded = dist_checkpointing.load(chunk.sharded_state_dict("module."), str(folder / "weights"))
            state = {key.removeprefix("module."): value for key, value in loaded.items() if key.startswith("module.")}
        chunk.load_state_dict({key: value for key, value in state.items() if "pooler_head" not in key}, strict=True)
    if save:
        dist_checkpointing.save(chunks[0].sharded_state_dict("module."), str(save))

    def call(chunk):
        scores = head and chunk.post_process
        chunk.post_process &= not scores  # stop at the final norm
        output = chunk(tokens.to(device), torch.arange(16, device=device).expand(2, 16), None)
        if scores:
            inner = (output.cpu() @ head["dense1.weight"].T + head["dense1.bias"]).relu()
            return (inner @ head["dense2.weight"].T + head["dense2.bias"])[..., 0].T
        return output

    return _forward(chunks, layout, rank, call).cpu()


def _bert(folder, layout, rank):
    from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.transformer.enums import AttnBackend

    config, device = _config(BERT, layout), torch.cuda.current_device()
    config.attention_backend = AttnBackend.local
    for name in ("FLASH", "FUSED", "UNFUSED"):  # where the models before it left their backend
        os.environ.pop(f"NVTE_{name}_ATTN", None)
    ends = {"pre_process": rank.pp == 0, "post_process": rank.pp == layout.pp - 1}
    options = {"share_embeddings_and_output_weights": True, "parallel_output": False}
    model = BertModel(config, 2, bert_layer_local_spec, config.vocab_size, 32, **ends, **options).to(device)
    saved = load_rank(folder / "release" / rank_folder(rank, layout) / "model_optim_rng.pt")
    model.load_state_dict(saved["model"], strict=True)
    tokens = TOKENS.to(device)
    logits, binary = _forward([model], layout, rank, lambda _: model(tokens, torch.ones_like(tokens), tokens % 2))
    return logits[..., :50].cpu(), binary.cpu()


def _run_all(jobs, berts):
    outputs = {}
    for name, layout in LAYOUTS.items():
        rank = _start(layout)
        for case, (folder, tokens, save) in jobs.items():
            if case[1] == name:
                outputs[case] = _language_model(folder, layout, rank, tokens, save)
        if name in berts:
            with mock.patch.dict(os.environ):
                outputs["bert", name] = _bert(berts[name], layout, rank)
    return outputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def references(folder):
    """Each model's source, its tokens, and the outputs that upstream code gave for them."""
    found, upstream = {}, SHARED_DATA / "checkpoints"
    for name in LANGUAGE_MODELS + REWARD_MODELS if upstream.is_dir() else ():
        expected = load_file(upstream / f"{name}.expected.safetensors")
        found[name] = (upstream / name, expected["input_ids"], expected.get("logits", expected.get("scores")))
    for family in ["llama", *FAMILIES]:
        source = tiny_hf(folder / family, family, **{"num_key_value_heads": 4} if family == "llama" else {})
        found[family] = (source, TOKENS, hf_logits(source))
    return found


@pytest.fixture(scope="module")
def outputs(references, folder):
    jobs, latest = {}, {name: source for name, (source, _, _) in references.items()}
    for case in (case for case in CASES if case[0] in references):
        name, layout, kind = case
        model, target = open_model(latest[name]), folder / "-".join(case)
        write_megatron(model, target, LAYOUTS[layout]) if kind == "ranks" else write_nemo(model, target)
        latest[name], save = target, folder / f"saved-{name}/weights"
        if case in SAVED_BY_MEGATRON:
            save.mkdir(parents=True)
            write_nemo_context(model, save.parent / "context")
        jobs[case] = (target, references[name][1], case in SAVED_BY_MEGATRON and save)

    square, vector = (16, 16), (16,)
    head = {f"{name}.weight": square for name in ("lm_head.dense", "pooler.dense")}
    head |= {f"{name}.bias": vector for name in ("lm_head.dense", "pooler.dense", "lm_head.layer_norm")}
    head |= {"lm_head.layer_norm.weight": vector, "output_layer.bias": (50,), "binary_head.bias": (2,)}
    head |= {"binary_head.weight": (2, 16), "embedding.tokentype_embeddings.weight": (2, 16)}
    berts = {layout: folder / f"bert-{layout}" for layout in ("tp1", "tp4", "tp2_pp2")}
    model = random_model(BERT, kind="bert", head=head)
    for layout, target in berts.items():
        write_megatron(model, legacy := folder / f"legacy-{layout}", replace(LAYOUTS[layout], names="legacy"))
        write_megatron(open_model(legacy), target, LAYOUTS[layout])
        model = open_model(target)
    return run_ranks(_run_all, RANKS, jobs, berts)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_outputs_in_each_layout(outputs, references, case, request):
    if case[0] in LANGUAGE_MODELS + REWARD_MODELS:
        request.getfixturevalue("upstream")  # skips without those files
    expected = references[case[0]][2]
    for of_rank in outputs:
        torch.testing.assert_close(of_rank[case][..., : expected.size(-1)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["tp4", "tp2_pp2"])
def test_bert_keeps_both_heads(outputs, layout):
    for of_rank in outputs:
        torch.testing.assert_close(of_rank["bert", layout], of_rank["bert", "tp1"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [case[0] for case in SAVED_BY_MEGATRON])
def test_what_megatron_saves_beside_our_context_opens_without_its_padding(outputs, references, folder, name):
    saved = folder / f"saved-{name}"
    check_pickles(saved / "weights")
    assert_same(open_model(saved), open_model(references[name][0]))
    assert sharded_weights(open_model(saved), folder / "cache") == saved
