import json
import math
import weakref
from collections import UserDict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from nemo_kd.architecture import tensor_shapes
from nemo_kd.checkpoints import open_model, write_hf
from nemo_kd.checkpoints.model import Identity
from nemo_kd.config.data import DataConfig
from nemo_kd.config.prune import PruneConfig
from nemo_kd.data import prepare_data
from nemo_kd.errors import UserError
from nemo_kd.pruning import pruned_student, stack
from tests.pruning.helpers import SAMPLES, TOKENS, hf_logits, measured, on_a_rank, our_logits, prune
from tests.tiny import tiny_hf

pytestmark = pytest.mark.stack
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "nemotron", "gpt2", "gemma2", "gemma3_text", "smollm3"]
EACH = [
    pytest.param(each, marks=[pytest.mark.exhaustive] * (each not in ("llama", "gpt2", "gemma2"))) for each in FAMILIES
]
EVERY_AXIS = PruneConfig(num_layers=3, hidden_size=16, ffn_hidden_size=20, num_attention_heads=2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: open_model(str(tiny_hf(tmp_path_factory.mktemp(family), family))) for family in FAMILIES}


def exported_logits(model, folder):
    write_hf(model, folder)
    return hf_logits(folder)


def edited(model):
    return replace(model, tensors=dict(model.tensors))


@pytest.mark.parametrize("family", EACH)
def test_the_full_size_leaves_the_logits_unchanged(models, family, tmp_path):
    model = models[family]
    pruned = prune(
        model,
        PruneConfig(**{axis: getattr(model.architecture, axis) for axis in model.architecture.prunable_axes}),
        SAMPLES,
    )
    assert torch.equal(exported_logits(pruned.model, tmp_path / "out"), hf_logits(model.path))


@pytest.mark.parametrize("family", EACH)
def test_a_cut_on_every_axis_exports(models, family, tmp_path):
    pruned = prune(models[family], EVERY_AXIS, SAMPLES)
    student = pruned.model
    assert {name: tensor.shape for name, tensor in student.tensors.items()} == tensor_shapes(student.architecture)
    assert_close(exported_logits(student, tmp_path / "out"), our_logits(student), atol=1e-4, rtol=0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert pruned.kept["after"]["parameters"] == loaded.num_parameters()
    assert json.loads(json.dumps(pruned.kept)) == pruned.kept
    assert student.path is None and student.identity != models[family].identity


@pytest.mark.parametrize("family", EACH)
def test_idle_layers_neurons_and_heads_go_and_the_function_stays(models, family, tmp_path):
    model = edited(models[family])
    arch = model.architecture
    for name, tensor in model.tensors.items():
        if name.endswith("linear_fc2.weight"):
            tensor[:, ::2] = 0
        if name.endswith("linear_proj.weight"):
            tensor.view(32, 4, -1)[:, [0, 3] if ".0." in name else [1, 2]] = 0
        if name.startswith("decoder.layers.1.") and ("linear_proj" in name or "linear_fc2" in name):
            tensor.zero_()
    config = PruneConfig(num_layers=3, ffn_hidden_size=arch.ffn_hidden_size // 2, num_attention_heads=2)
    pruned = prune(model, config, SAMPLES)
    assert pruned.kept["layers"] == [0, 2, 3]
    assert pruned.kept["width"]["heads"] == {"0": [1, 2], "2": [0, 3], "3": [0, 3]}
    assert_close(our_logits(pruned.model), exported_logits(model, tmp_path / "out"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_idle_channels_of_a_gemma_go_though_its_embedding_is_scaled_by_the_width(tmp_path, tied):
    model = edited(open_model(tiny_hf(tmp_path / "source", "gemma2", tie_word_embeddings=tied, rms_norm_eps=1e-12)))
    for name, tensor in model.tensors.items():
        if name.endswith(("linear_proj.weight", "linear_fc2.weight", "word_embeddings.weight")):
            (tensor.T if "embedding" in name else tensor)[::2] = 0
    student = prune(model, PruneConfig(hidden_size=16), SAMPLES).model
    assert_close(exported_logits(student, tmp_path / "a"), exported_logits(model, tmp_path / "b"), atol=1e-4, rtol=0)


def test_phi_3_is_cut_as_its_fused_projections_are_stored(tmp_path):
    model = open_model(tiny_hf(tmp_path / "source", "phi3"))
    student = prune(model, EVERY_AXIS, SAMPLES).model
    assert_close(exported_logits(student, tmp_path / "out"), our_logits(student), atol=1e-4, rtol=0)


def test_an_idle_group_goes_with_its_heads(models, tmp_path):
    model = edited(models["qwen2"])
    for layer in range(4):
        model.tensors[f"decoder.layers.{layer}.self_attention.linear_proj.weight"].view(32, 2, -1)[:, layer % 2] = 0
    student = prune(model, PruneConfig(num_query_groups=1), SAMPLES).model
    assert_close(exported_logits(student, tmp_path / "a"), exported_logits(model, tmp_path / "b"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3", "nemotron", "gpt2"])
def test_idle_channels_go_and_the_norms_make_up_for_it(models, family):
    model = edited(models[family])
    model = replace(model, architecture=replace(model.architecture, layernorm_epsilon=1e-12))
    live = [channel for channel in range(32) if channel % 4]
    for name, tensor in model.tensors.items():
        is_norm = any(norm in name for norm in ("input_layernorm", "mlp_layernorm", "final_layernorm"))
        if "linear_proj" in name or "linear_fc2" in name or "embedding" in name:
            written = tensor.T if "embedding" in name else tensor
            written[live] -= written[live].mean(0)  # or LayerNorm would move the idle channels off zero
            written[::4] = 0
        elif is_norm and name.endswith("bias"):
            tensor[::4] = 0
    pruned = prune(model, PruneConfig(hidden_size=24), SAMPLES)
    assert pruned.kept["width"]["channels"] == live
    assert_close(our_logits(pruned.model), our_logits(model), atol=1e-4, rtol=0)


@torch.no_grad()
def test_layers_go_in_the_order_of_a_greedy_search_in_transformers(models):
    reference = AutoModelForCausalLM.from_pretrained(models["llama"].path)
    layers = dict(enumerate(reference.model.layers))

    def predictions(without=None):
        reference.model.layers = torch.nn.ModuleList(layer for index, layer in layers.items() if index != without)
        return reference(TOKENS, use_cache=False).logits.flatten(0, 1).log_softmax(-1)

    target = predictions()
    removals = prune(models["llama"], PruneConfig(num_layers=1), SAMPLES).kept["removals"]
    assert len(removals) == 3
    for removal in removals:
        kl = {index: F.kl_div(predictions(index), target, reduction="batchmean", log_target=True) for index in layers}
        best = min(kl, key=kl.get)
        assert removal == {"layer": best, "kl": pytest.approx(kl[best].item(), abs=1e-4)}
        del layers[best]


class Watched(UserDict):
    """Notes the most layers whose weights were in memory together."""

    def __init__(self, tensors):
        super().__init__(tensors)
        self.alive, self.most = weakref.WeakValueDictionary(), 0

    def __getitem__(self, name):
        tensor = self.data[name].clone()
        self.alive[name] = tensor.untyped_storage()
        self.most = max(self.most, len({name.split(".")[2] for name in self.alive if ".layers." in name}))
        return tensor


def _most_layers_in_memory(model, config):
    stack._HOST_BYTES, tensors = 0, Watched(model.tensors)  # as for a large model
    measured(replace(model, tensors=tensors), config, SAMPLES)
    return tensors.most


@pytest.mark.parametrize("refit", [False, True])
def test_one_layer_is_in_memory_at_a_time(models, refit):
    assert on_a_rank(_most_layers_in_memory, models["llama"], EVERY_AXIS.model_copy(update={"refit": refit})) == 1


def test_the_dtype_is_kept(models):
    source, kept_wide = models["nemotron"], "decoder.layers.3.input_layernorm.weight"
    tensors = {name: tensor if name == kept_wide else tensor.bfloat16() for name, tensor in source.tensors.items()}
    source = replace(source, tensors=tensors, dtype=torch.bfloat16, full_precision=frozenset({kept_wide}))
    pruned = prune(source, EVERY_AXIS, SAMPLES)
    student = pruned.model
    assert student.full_precision == {f"decoder.layers.{pruned.kept['layers'].index(3)}.input_layernorm.weight"}
    assert all(tensor.dtype == student.dtype_of(name) for name, tensor in student.tensors.items())


@pytest.mark.parametrize("config", [PruneConfig(num_layers=2), PruneConfig(hidden_size=16)])
def test_a_broken_model_is_refused(models, config):
    model = edited(models["llama"])
    model.tensors["decoder.layers.2.mlp.linear_fc2.weight"][0, 0] = math.nan
    with pytest.raises(UserError, match="NaN"):
        prune(model, config, SAMPLES)


def test_a_reward_model_is_refused(models):
    with pytest.raises(UserError, match="reward model"):
        pruned_student(replace(models["llama"], kind="reward"), [EVERY_AXIS], None, None)


def test_the_choice_is_cached_by_model_config_and_data(models, tmp_path, caplog):
    caplog.set_level("INFO", "nemo_kd")

    def run(fingerprint="a", config=EVERY_AXIS, rows=TOKENS, seed=0):
        path = tmp_path / f"{len(rows)}.jsonl"
        path.write_text("".join(json.dumps({"input_ids": row, "labels": row}) + "\n" for row in rows.tolist()))
        settings = DataConfig(path=str(path), seq_length=32, val_fraction=0)
        data = prepare_data(
            settings, teacher_tokenizer=None, student_tokenizer=None, vocab_size=50, cache_dir=tmp_path, seed=seed
        )
        caplog.clear()
        model = replace(models["llama"], identity=Identity(fingerprint))
        return pruned_student(model, [config], data, tmp_path), "Pruning on" in caplog.text

    (first, measured_first), (again, measured_again) = run(), run()
    assert measured_first and not measured_again
    assert (again.kept, again.model.identity) == (first.kept, first.model.identity)
    assert torch.equal(our_logits(again.model), our_logits(first.model))
    for change in ({"fingerprint": "b"}, {"config": PruneConfig(num_layers=3)}, {"rows": TOKENS[:3]}, {"seed": 1}):
        assert run(**change)[1], change
