"""Pruning experts, and pruning families that only `transformers` runs. Plain `transformers` checks each export."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.backends import anatomy, open_for, write_any
from nemo_kd.config.prune import PruneConfig, candidate_cuts
from nemo_kd.errors import UserError
from nemo_kd.pruning.search import measure
from nemo_kd.pruning.stack import Stack
from tests.every_family import save_all, save_tiny, show, tiny_config
from tests.pruning.helpers import SAMPLES, TOKENS, applied, hf_logits, measured, on_a_rank, prune
from tests.pruning.test_refit import CORPUS, HELD_OUT
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack
FAMILIES = ["granite", "olmo2", "lfm2", "gpt_oss", "qwen3_5_text", "gemma4_text", "granitemoehybrid", "deepseek_v3"]
RESCALED = ("bitnet", "minicpm3")  # a norm over the neurons, and a factor by depth, change with the cut
MIXTURES = [("mixtral", "megatron"), ("qwen2_moe", "megatron"), ("mixtral", "transformers"), ("gpt_oss", "auto")]


def exported_logits(model, tokens=TOKENS):
    with tempfile.TemporaryDirectory() as folder:
        write_any(model, Path(folder), "hf")
        return hf_logits(folder, tokens)


def kl(student, source):
    ours, theirs = exported_logits(student, HELD_OUT), hf_logits(source.path, HELD_OUT)
    return F.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="batchmean", log_target=True)


@torch.no_grad()
def masked_logits(folder, plan):
    """Of the source, where what the plan drops is passed over or multiplied by 0."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for index, layer in enumerate(anatomy.layers_of(model)):
        if index not in plan.layers:
            layer.register_forward_hook(_passed_over, with_kwargs=True)
        width = model.get_input_embeddings().weight.size(1)
        for block in (block for block in anatomy.blocks(layer, width) if block.is_mlp and index in plan.width.neurons):
            _keep_columns(anatomy.matrix(layer.get_submodule(block.writer)), plan.width.neurons[index])
        for expert, neurons in enumerate(plan.width.expert_neurons.get(index, ())):
            experts = layer.get_submodule(anatomy.experts_name(layer))
            _keep_columns(experts.down_proj[expert].T if experts.is_transposed else experts.down_proj[expert], neurons)
    return model(TOKENS, attention_mask=torch.ones_like(TOKENS), use_cache=False).logits.flatten(0, 1)


def _passed_over(layer, args, kwargs, output):
    state = anatomy.state_in(args, kwargs)
    return state if torch.is_tensor(output) else (state, *output[1:])


def _keep_columns(matrix, kept):
    matrix[:, [column for column in range(matrix.size(1)) if column not in kept]] = 0


def outcome(folder):
    """On a rank. A cut is right if it computes what is left of the source, and the refit then brings it closer."""
    try:
        source = open_for("transformers", str(folder))
        arch, axes = source.architecture, source.architecture.prunable_axes
        sizes = {"num_layers": max(arch.num_layers - 1, 1), "ffn_hidden_size": arch.ffn_hidden_size // 2}
        sizes = {axis: size for axis, size in sizes.items() if axis in axes or axis == "num_layers"}
        (config,) = candidate_cuts(PruneConfig(**sizes, refit_tokens=3072), arch)
        plan, fitted = measured(source, config, CORPUS)
        cut = applied(source, plan.model_copy(update={"refit": None}), {}).model
        if arch.model_type not in RESCALED and not torch.allclose(
            exported_logits(cut), masked_logits(folder, plan), atol=1e-3
        ):
            return "wrong cut"
        if not kl(applied(source, plan, fitted).model, source) < kl(cut, source):
            return "wrong refit"
    except UserError as error:
        return f"refused: {error}"
    return f"right in {' and '.join(sizes)}"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_computes_what_is_left_of_the_source_and_the_refit_gains(family, tmp_path):
    save_tiny(tmp_path, tiny_config(family, **_SIX_LAYERS if family == "gemma4_text" else {}))
    assert on_a_rank(outcome, tmp_path) == "right in num_layers and ffn_hidden_size"


_SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}


def _outcomes(folders):
    return {family: _or_its_crash(folder) for family, folder in folders.items()}


def _or_its_crash(folder):
    try:
        return outcome(folder)
    except Exception as error:
        return f"crashed: {error!r:.200}"


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_every_causal_family_is_cut_right_or_refused(tmp_path):
    """`pytest -s` shows the families of each outcome."""
    families = show(on_a_rank(_outcomes, save_all(tmp_path)), tmp_path)
    assert [each for each in families if each.startswith(("wrong", "crashed"))] == []
    assert len(families["right in num_layers and ffn_hidden_size"]) >= 130


@torch.no_grad()
def saliencies(folder):
    """For each layer and expert: over the tokens that pick it, the mean length of what it adds."""
    model, found = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), []

    def note(experts, given):
        inputs, picks, gates = given
        slots = range(picks.size(1))
        lengths = torch.stack([experts.forward(inputs, picks[:, [at]], gates[:, [at]]).norm(dim=1) for at in slots], 1)
        found.append(torch.stack([lengths[picks == expert].mean() for expert in range(4)]).nan_to_num())

    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(note)
    model(TOKENS)
    return model, found


@pytest.mark.parametrize(("family", "backend"), MIXTURES)
def test_reap_keeps_the_most_salient_experts_and_their_rows_of_the_router(family, backend, tmp_path):
    source = open_for(backend, str(tiny_hf(tmp_path, family)))
    pruned, (reference, scores) = prune(source, PruneConfig(num_experts=3, refit=False), SAMPLES), saliencies(tmp_path)
    assert list(pruned.kept["width"]["experts"].values()) == [sorted(each.topk(3).indices.tolist()) for each in scores]
    for layer, each in zip(reference.model.layers, scores, strict=True):
        for name, weight in layer.mlp.named_parameters():
            weight.data = weight.data if "shared" in name else weight.data[each.topk(3).indices.sort().values]
        for module in layer.mlp.modules():
            module.num_experts = 3
    assert_close(exported_logits(pruned.model), reference(TOKENS).logits.flatten(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "backend"), [*MIXTURES, ("deepseek_v3", "auto")])
def test_the_refit_makes_up_for_experts(family, backend, tmp_path):
    source = open_for(backend, str(tiny_hf(tmp_path, family, **{"n_routed_experts": 8} if "deep" in family else {})))
    sizes = {"num_experts": source.architecture.num_experts // 2, "ffn_hidden_size": 16, "num_layers": 3}
    plan, fitted = on_a_rank(measured, source, PruneConfig(**sizes, refit_tokens=3072), CORPUS)
    cut = applied(source, plan.model_copy(update={"refit": None}), {}).model
    assert any("experts" in name for name in fitted)
    assert kl(applied(source, plan, fitted).model, source) < 0.9 * kl(cut, source)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2"])
def test_both_backends_keep_the_same_parts_and_fit_the_same_weights(family, tmp_path):
    config = PruneConfig(num_layers=3, ffn_hidden_size=24, num_experts=3 if family == "mixtral" else None)
    config = config.model_copy(update={"refit_tokens": 2048})
    folder = str(tiny_hf(tmp_path, family))
    ours, theirs = (prune(open_for(backend, folder), config, CORPUS) for backend in ("megatron", "transformers"))
    assert (ours.kept["layers"], ours.kept["width"]) == (theirs.kept["layers"], theirs.kept["width"])
    assert_close(exported_logits(ours.model), exported_logits(theirs.model), atol=0.02, rtol=0)


def test_a_native_mamba_loses_layers(tmp_path):
    source = open_for("megatron", str(tiny_hf(tmp_path, "mamba2")))
    plan, fitted = on_a_rank(measured, source, PruneConfig(num_layers=3, refit_tokens=2048), CORPUS)
    cut = applied(source, plan.model_copy(update={"refit": None}), {}).model
    assert_close(exported_logits(cut), masked_logits(tmp_path, plan), atol=1e-4, rtol=0)
    assert kl(applied(source, plan, fitted).model, source) < 0.9 * kl(cut, source)


def _within_a_budget(source, cuts):
    return measure(Stack(source), cuts, CORPUS, print)


@pytest.mark.parametrize("family", ["lfm2", "gpt_oss", "qwen3_5_text"])
def test_a_budget_is_met_though_layers_differ_in_size(family, tmp_path):
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 2} if "qwen" in family else {}
    save_tiny(tmp_path, tiny_config(family, **kinds))
    source = open_for("auto", str(tmp_path))
    budget, cuts = (
        0.7 * parameter_count(source.architecture),
        candidate_cuts(PruneConfig(parameters="70%", refit=False), source.architecture),
    )
    plan = on_a_rank(_within_a_budget, source, cuts)
    write_any(applied(source, plan, {}).model, tmp_path / "out", "hf")
    assert len(plan.candidates) == len(cuts) > 1
    assert 0.9 * budget <= AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters() <= budget
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == family


def test_groups_of_experts_stay_equal(tmp_path):
    arch = open_for("auto", str(tiny_hf(tmp_path, "deepseek_v3", n_routed_experts=8))).architecture
    with pytest.raises(UserError, match="Keep at least 4, in a multiple of its 2 groups"):
        PruneConfig(num_experts=5).pruned_architecture(arch)
    with pytest.raises(UserError, match="hidden_size=16 can't be cut in this model"):
        PruneConfig(hidden_size=16).pruned_architecture(arch)
