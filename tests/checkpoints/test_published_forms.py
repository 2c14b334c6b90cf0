"""Models that are published as more than plain weights: within a vision-language model, or in FP8."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.helpers import TOKENS, edit_json, hf_logits, run_convert
from tests.tiny import FAMILIES, tiny_hf, tiny_tokenizer

IDS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_EYES = {
    "depth": 1,
    "hidden_size": 16,
    "embed_dim": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}
TOWERS = {
    "gemma3": (FAMILIES["gemma3_text"], EYES | {"image_size": 32}),
    "mistral3": (FAMILIES["mistral"] | {"model_type": "mistral"}, EYES | {"model_type": "pixtral"}),
    "qwen2_vl": (FAMILIES["qwen2"] | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, QWEN_EYES),
    "qwen2_5_vl": (FAMILIES["qwen2"] | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}, QWEN_EYES),
    "qwen3_vl": (
        FAMILIES["qwen3"]
        | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}},
        QWEN_EYES | {"deepstack_visual_indexes": []},
    ),
}


@pytest.mark.parametrize("kind", TOWERS)
def test_the_text_tower_computes_what_the_whole_model_does_on_text(tmp_path, capsys, kind):
    text, vision = TOWERS[kind]
    tied = text["tie_word_embeddings"]
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | IDS, vision_config=dict(vision), tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
    for weight in model.parameters():
        weight.add_(0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel())))
    model.save_pretrained(tmp_path / "whole")
    tiny_tokenizer().save_pretrained(tmp_path / "whole")
    capsys.readouterr()
    assert run_convert(tmp_path / "whole", tmp_path / "text") == 0
    assert capsys.readouterr().err.strip().endswith("The source's vision tower is not converted.")
    torch.testing.assert_close(hf_logits(tmp_path / "text"), model(TOKENS).logits, atol=1e-4, rtol=0)


def test_gemma_3s_published_config_leaves_most_sizes_to_their_defaults():
    from nemo_kd.architecture.families import FAMILIES as OURS
    from nemo_kd.architecture.families.family import read_architecture
    from nemo_kd.architecture.settings import Settings
    from nemo_kd.checkpoints.formats.hf_weights import text_settings

    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    short = text_settings(Settings({"model_type": "gemma3", "text_config": text}, "config.json"))
    full = Settings(transformers.Gemma3Config(text_config=text).text_config.to_dict(), "config.json")
    assert read_architecture(OURS["gemma3_text"], short) == read_architecture(OURS["gemma3_text"], full)


def _in_fp8(folder, block=(16, 20)):
    """Returns the weights as they are after rounding. No width is a multiple of the block's."""
    saved, rounded = {}, load_file(folder / "model.safetensors")
    for name, weight in rounded.items():
        saved[name] = weight
        if name.endswith("_proj.weight"):
            tiles = [rows.split(block[1], 1) for rows in weight.split(block[0])]
            scales = torch.tensor([[tile.abs().max() / 448 for tile in row] for row in tiles])
            each = torch.kron(scales, torch.ones(block))[: weight.size(0), : weight.size(1)]
            saved |= {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            rounded[name] = saved[name].float() * each
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return rounded, settings


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_fp8_blocks_are_multiplied_by_their_scales(tmp_path, family):
    rounded, _ = _in_fp8(tiny_hf(tmp_path / "fp8", family))
    assert run_convert(tmp_path / "fp8", tmp_path / "plain") == 0
    torch.testing.assert_close(load_file(tmp_path / "plain/model.safetensors"), rounded, atol=0, rtol=0)
    assert "quantization_config" not in (tmp_path / "plain/config.json").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_block_size": [16, 8]}, "_scale_inv of the shape"),
        ({"weight_block_size": None}, "a scale for each block"),
        ({"activation_scheme": "static"}, "activation_scheme='static'"),
        ({"quant_method": "awq"}, "quantization_config"),
    ],
)
def test_fp8_that_the_config_doesnt_describe_is_refused(tmp_path, capsys, change, message):
    _, settings = _in_fp8(tiny_hf(tmp_path / "fp8"))
    edit_json(tmp_path / "fp8/config.json", quantization_config=settings | change)
    assert run_convert(tmp_path / "fp8", tmp_path / "plain") == 2
    assert message in capsys.readouterr().err
