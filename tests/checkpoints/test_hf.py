import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_kd.checkpoints import Layout, open_model, write_hf, write_megatron, write_nemo
from nemo_kd.errors import UserError
from tests.checkpoints.helpers import TOKENS, assert_same, edit_json, hf_logits, run_convert, writable_copy
from tests.tiny import BEYOND_MEGATRON_LM, FAMILIES, tiny_hf


def through_every_format(source, folder, **layout):
    write_nemo(open_model(source), folder / "nemo")
    write_megatron(open_model(folder / "nemo"), folder / "megatron", Layout(**layout))
    write_hf(open_model(folder / "megatron"), folder / "back")
    return folder / "back"


def assert_same_weights(folder, source):
    ours, theirs = load_file(folder / "model.safetensors"), load_file(source / "model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(ours[name].dtype == tensor.dtype and torch.equal(ours[name], tensor) for name, tensor in theirs.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_back_bit_for_bit(tmp_path, family):
    source = tiny_hf(tmp_path / "source", family)
    if family in BEYOND_MEGATRON_LM:
        with pytest.raises(UserError, match="Megatron-LM would ignore"):
            through_every_format(source, tmp_path)
        write_hf(open_model(tmp_path / "nemo"), back := tmp_path / "back")
    else:
        back = through_every_format(source, tmp_path, tp=1 if family == "mamba2" else 2, pp=2)
    assert_same_weights(back, source)
    assert torch.equal(hf_logits(back), hf_logits(source))
    assert type(transformers.AutoConfig.from_pretrained(back)) is type(transformers.AutoConfig.from_pretrained(source))


def test_settings_and_tokenizer_survive_and_padding_does_not(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    settings = {"head_dim": 16, "vocab_size": 57, "rope_scaling": scaling, "max_position_embeddings": 16384}
    source = tiny_hf(tmp_path / "source", eos_token_id=[2, 50], **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for message in messages %}é{{ message.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(source)

    back = through_every_format(source, tmp_path, tp=2)

    config = transformers.AutoConfig.from_pretrained(back)
    loaded = settings | {"rope_scaling": scaling | {"rope_theta": 1e4}}
    assert {name: getattr(config, name) for name in settings} == loaded
    assert config.eos_token_id == transformers.GenerationConfig.from_pretrained(back).eos_token_id == [2, 50]
    restored = transformers.AutoTokenizer.from_pretrained(back)
    assert (restored.get_vocab(), restored.chat_template) == (tokenizer.get_vocab(), tokenizer.chat_template)
    assert_same_weights(back, source)


@pytest.mark.parametrize("form", ["shards", "bin", "bin_shards", "bin_before_zip"])
def test_other_weight_files(tmp_path, form):
    source = tiny_hf(tmp_path / "source", "gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    size = "30KB" if "shards" in form else "1GB"
    model.save_pretrained(tmp_path / form, safe_serialization=form == "shards", max_shard_size=size)
    if form == "bin_before_zip":
        state = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}  # as on the hub
        state["wpe.weight"] = torch.cat([torch.zeros(3, 32), state["wpe.weight"]]).T.contiguous().T[3:]  # a view
        torch.save(state, tmp_path / form / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_same(open_model(tmp_path / form), open_model(source))


def test_transformers_reads_our_shards(llama, tmp_path):
    write_hf(open_model(llama), tmp_path / "out", shard_bytes=30_000)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 3
    assert torch.equal(hf_logits(tmp_path / "out"), hf_logits(llama))


def test_fp32_tensors_of_a_bf16_model_stay_fp32(tmp_path):
    source = tiny_hf(tmp_path / "source", "mamba2")
    weights = load_file(source / "model.safetensors")
    save_file({k: v if "A_log" in k else v.bfloat16() for k, v in weights.items()}, source / "model.safetensors")
    assert open_model(source).dtype == torch.bfloat16
    assert_same_weights(through_every_format(source, tmp_path), source)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_classifier_comes_back_from_megatron(tmp_path, family):
    classifier = transformers.AutoModelForSequenceClassification
    source = tiny_hf(tmp_path / "source", family, auto_class=classifier, num_labels=3, pad_token_id=0)
    back = through_every_format(source, tmp_path, tp=2, pp=2)
    assert open_model(tmp_path / "megatron").head == {"rm_head.weight": (3, 32)}
    assert torch.equal(hf_logits(back, TOKENS, classifier), hf_logits(source, TOKENS, classifier))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop("model.layers.2.mlp.up_proj.weight"), "lacks model.layers.2.mlp.up_proj.weight"),
        (
            lambda w: w.update({"model.layers.1.self_attn.q_proj.bias": torch.ones(32)}),
            "holds .*1.self_attn.q_proj.bias",
        ),
        (lambda w: w.update({"model.norm.weight": torch.ones(31)}), r"model.norm.weight has the shape \[31\]"),
        (lambda w: w.update({"lm_head.weight": torch.ones(50, 32).char()}), "stored as torch.int8"),
        (
            lambda w: w.update({"lm_head.weight_scale_inv": torch.ones(1)}),
            "quantized, as to FP8.*no quantization_config",
        ),
        (lambda w: w.update({"lm_head.lora_A.default.weight": torch.ones(1)}), "unmerged LoRA"),
        (lambda w: w.update({"_orig_mod.model.norm.weight": torch.ones(32)}), "model.norm.weight twice"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(llama, tmp_path, edit, message):
    file = writable_copy(llama, tmp_path / "copy") / "model.safetensors"
    edit(weights := load_file(llama / "model.safetensors"))
    save_file(weights, file)
    with pytest.raises(UserError, match=message):
        open_model(file)


def test_a_tied_model_with_another_output_layer_is_refused(llama, tmp_path, capsys):
    config = writable_copy(llama, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert run_convert(config, tmp_path / "out") == 2
    assert "output layer that is tied" in capsys.readouterr().err


@pytest.mark.hub
def test_smollm2_comes_back_bit_for_bit(tmp_path):
    model = open_model("HuggingFaceTB/SmolLM2-135M")
    back = through_every_format("hf://HuggingFaceTB/SmolLM2-135M", tmp_path, tp=3, pp=2)
    assert_same_weights(back, model.path)
    assert (back / "tokenizer.json").read_bytes() == (model.path / "tokenizer.json").read_bytes()


def test_the_weights_are_as_readable_as_the_other_files(llama, tmp_path):
    write_hf(open_model(llama), tmp_path / "hf")
    assert len({file.stat().st_mode for file in (tmp_path / "hf").iterdir()}) == 1


def test_a_llama_whose_heads_do_not_divide_its_width_is_written_as_a_mistral(tmp_path):
    source = tiny_hf(tmp_path / "source", "mistral", hidden_size=30, head_dim=8, sliding_window=None)
    expected = hf_logits(source)  # transformers 5 neither saves nor loads such a Llama
    edit_json(source / "config.json", model_type="llama", architectures=["LlamaForCausalLM"], sliding_window=...)
    write_hf(open_model(source), tmp_path / "out")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.architectures, config.sliding_window) == (["MistralForCausalLM"], None)
    assert torch.equal(hf_logits(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    "wrapped", ["_orig_mod.model.layers.", "module._orig_mod.model.layers.", "model._orig_mod.layers."]
)
def test_names_from_a_compiled_model(llama, tmp_path, wrapped):
    file = writable_copy(llama, tmp_path / "copy") / "model.safetensors"
    save_file({name.replace("model.layers.", wrapped): tensor for name, tensor in load_file(file).items()}, file)
    assert_same(open_model(file), open_model(llama))


def test_fused_experts_in_a_torch_file(tmp_path):
    source = tiny_hf(tmp_path / "source", "qwen3_moe")
    weights = load_file(writable_copy(source, tmp_path / "copy") / "model.safetensors")
    for block in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
        gate, up, down = (
            torch.stack([weights.pop(f"{block}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{block}.gate_up_proj": torch.cat([gate, up], 1), f"{block}.down_proj": down}
    (tmp_path / "copy/model.safetensors").unlink()
    torch.save(weights, tmp_path / "copy/pytorch_model.bin")
    assert_same(open_model(tmp_path / "copy"), open_model(source))
    torch.save(weights | {f"{block}.down_proj": down.mT.contiguous().mT}, tmp_path / "copy/pytorch_model.bin")
    with pytest.raises(UserError, match="fused experts"):
        open_model(tmp_path / "copy")
