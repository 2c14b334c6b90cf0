"""Every kind of student, through every export and `convert`, against the logits of the model in the ranks."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import nemo_kd
from nemo_kd import prune
from nemo_kd.checkpoints import open_model
from nemo_kd.files.owned import files_in
from tests.checkpoints.helpers import TOKENS, assert_same, hf_logits, packed_logits, run_convert
from tests.tiny import BEYOND_MEGATRON_LM, tiny_hf
from tests.training_runs import GPUS, on_this_machine

pytestmark = pytest.mark.stack

# Wide enough for blocks of 128 at TP=2. They don't divide the hidden size.
SIZES = {"num_hidden_layers": 2, "hidden_size": 192, "head_dim": 64, "intermediate_size": 256}
PHI3 = {"family": "phi3", "hidden_size": 256, "rope_scaling": None}
PRUNED = {"student.prune.num_layers": 1, "student.prune.hidden_size": 128, "student.prune.refit_tokens": 256}
LORA, TP = {"student.lora.rank": 2, "optim.lr": 0.01}, {"parallel.tp": 2}

# What vLLM makes a parameter for, in each of its schemes. It raises on any other tensor.
STATIC, DYNAMIC = {"weight", "weight_scale", "input_scale"}, {"weight", "weight_scale"}
PACKED = {"weight_packed", "weight_scale", "weight_shape"}
SCHEMES = {
    "int8": DYNAMIC,
    "int8_default": STATIC,
    "int8_smoothquant": STATIC,
    "int4": PACKED,
    "int4_awq": PACKED,
    "fp8": STATIC,
    "fp8_per_channel_per_token": DYNAMIC,
    "fp8_2d_blockwise_weight_only": DYNAMIC,
    "w4a8_awq_beta": None,
}


def case(name, scheme=None, keys=None, *, marks=(), **model):
    keys = (keys or {}) | ({"student.quantize": scheme, "student.calibration_sequences": 2} if scheme else {})
    return pytest.param(keys, {"family": "qwen2"} | model, id=", ".join(filter(None, [scheme, name])), marks=marks)


_ON_A_GPU = pytest.mark.skipif(not GPUS, reason="ModelOpt rounds to these numbers only on a GPU")
CASES = [
    case("plain"),
    case("pruned", keys=PRUNED),
    case("LoRA", keys=LORA | TP),
    case("pruned, LoRA", keys=PRUNED | LORA),
    case("tied", "int8", tie_word_embeddings=True),
    case("", "int8_default"),
    case("Nemotron", "int8_smoothquant", TP, family="nemotron"),
    case("Gemma", "int8_smoothquant", family="gemma3_text", tie_word_embeddings=False),
    case("pruned", "int8_smoothquant", PRUNED),
    case("", "int4", TP),
    case("", "int4_awq", TP),
    case("Phi-3", "int4_awq", TP, **PHI3),
    case("pruned", "int4_awq", PRUNED),
    case("", "fp8"),
    case("Phi-3", "fp8", **PHI3),
    case("", "fp8_per_channel_per_token", family="qwen3"),
    case("", "fp8_2d_blockwise_weight_only", family="llama", intermediate_size=192),
    case("", "w4a8_awq_beta"),
    *(
        case("pruned", name, PRUNED, marks=pytest.mark.exhaustive)
        for name in sorted(SCHEMES.keys() - {"int8_smoothquant", "int4_awq"})
    ),
    *(case("", name, marks=[pytest.mark.gpu, _ON_A_GPU]) for name in ("nvfp4_default", "mxfp8_default")),
]


def train(folder, keys, tokens):
    """The run, and its student's logits after the last step: as it is, and with no input of a layer rounded."""
    import lightning.pytorch as pl

    class Logits(pl.Callback):
        @torch.no_grad()
        def on_train_end(self, trainer, model):
            student = model.core_module.eval()
            rounding = [each for name, each in student.named_modules() if name.endswith(".input_quantizer")]

            def logits():
                return student(tokens.cuda(), None, None, runtime_gather_output=True).float().cpu()

            self.trained = logits()
            for quantizer in rounding:
                quantizer.disable_quant()  # the factors of SmoothQuant and AWQ stay
            self.with_exact_inputs = logits()

    (folder / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in tokens.tolist()))
    usual = {"data.path": folder / "rows.jsonl", "data.val_fraction": 0, "data.seq_length": tokens.size(1)}
    usual |= {"data.global_batch_size": 2, "trainer.max_steps": 2, "trainer.precision": "fp32", "optim.lr": 1e-4}
    usual |= {"balancer": "static", "balancer.alpha": 0.5, "out_dir": folder / "run", "log.tensorboard": False}
    result = nemo_kd.run(*on_this_machine(usual, keys), callbacks=[found := Logits()])
    return result.out_dir, found.trained, found.with_exact_inputs


def converted(run, folder, formats):
    """The run as Hugging Face models: directly, and by way of other formats."""
    for name in formats:
        assert run_convert(run, folder / name, "--to", name, *["--tp", "2"] * (name == "megatron")) == 0
        assert run_convert(folder / name, folder / f"from_{name}", "--to", "hf") == 0
        yield folder / f"from_{name}"


@pytest.mark.parametrize(("keys", "model"), CASES)
def test_every_export_gives_the_logits_of_the_trained_student(keys, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, scheme = tiny_hf(tmp_path / "source", **SIZES | model), keys.get("student.quantize")
    run, trained, with_exact_inputs = train(tmp_path, {"teacher.path": source, "student.path": source} | keys, TOKENS)
    assert (trained - hf_logits(source)).abs().max() > 0.05

    formats = ["hf", "nemo", *["megatron"] * (model["family"] not in BEYOND_MEGATRON_LM)]
    for folder in (run / "hf", *converted(run, tmp_path, formats)):
        assert_close(hf_logits(folder), with_exact_inputs, atol=2e-3, rtol=0)
    exports = {
        "hf",
        *["adapter", "base"] * ("student.lora.rank" in keys),
        *["hf_quantized"] * bool(SCHEMES.get(scheme)),
    }
    assert {folder.parent.name for folder in run.glob("[!.]*/*.safetensors")} == exports
    published = {name.rpartition(".")[2] for export in exports for name in files_in(run / export)}
    assert published <= {"json", "safetensors", "md", "jinja"}

    if "adapter" in exports:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", attn_implementation="eager")
        assert_close(adapted(TOKENS).logits, trained, atol=2e-3, rtol=0)
    if "hf_quantized" in exports:
        stored = load_file(run / "hf_quantized/model.safetensors")
        assert {key.rpartition(".")[2] for key in stored if "_proj." in key} - {"bias"} == SCHEMES[scheme]
        linear = sum(each.numel() for key, each in load_file(run / "hf/model.safetensors").items() if "_proj.w" in key)
        share_of_bf16 = sum(each.nbytes for key, each in stored.items() if "_proj.w" in key) / (2 * linear)
        assert share_of_bf16 < (0.28 if SCHEMES[scheme] == PACKED else 0.52)
        check_packed(run, trained, with_exact_inputs, TOKENS)
    if scheme == "int8_smoothquant":
        cut = ["--ffn-hidden-size", "128", "--no-refit", "--data", str(tmp_path / "rows.jsonl")]
        assert prune.main([str(run), "a", *cut]) == prune.main([str(run / "hf"), "b", *cut]) == 0
        assert_same(open_model("a"), open_model("b"))


def unrounded(layer, inputs):
    layer.quantization_enabled = False


def as_vllm_rounds(layer, inputs):
    """A token's largest value becomes 127, as in training. compressed-tensors makes it 127.5, and clips it."""
    unrounded(layer, inputs)
    factor = 127 / inputs[0].abs().amax(-1, keepdim=True)
    return (inputs[0] * factor).round() / factor


def check_packed(run, trained, with_exact_inputs, tokens):
    config = json.loads((run / "hf_quantized/config.json").read_text())["quantization_config"]
    inputs, logits = (
        config["config_groups"]["group_0"]["input_activations"],
        packed_logits(run / "hf_quantized", tokens),
    )
    assert_close(packed_logits(run / "hf_quantized", tokens, unrounded), with_exact_inputs, atol=2e-3, rtol=0)
    if not inputs:
        assert_close(logits, trained, atol=2e-3, rtol=0)
        return
    rounding_error = (with_exact_inputs - trained).norm(dim=-1)
    if inputs["dynamic"] and inputs["type"] == "int":
        assert ((logits - trained).norm(dim=-1) / rounding_error).mean() < 2
        logits = packed_logits(run / "hf_quantized", tokens, as_vllm_rounds)
    # The last bit of a sum can decide how an input is rounded, and so change the logits from that token on.
    errors = (logits - trained).norm(dim=-1) / rounding_error
    assert errors.quantile(0.1) < 1e-3 and errors.mean() < 0.3


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("scheme", ["int8_smoothquant", "int4_awq"])
def test_a_real_model(scheme, tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "The miller's daughter carried flour to the town by the river. "
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        [text * 3, text.upper() * 3], max_length=32, truncation=True
    )
    tokens = torch.tensor(tokens.input_ids)
    keys = {"teacher.path": name, "student.path": name, "student.quantize": scheme, "student.calibration_sequences": 2}
    run, trained, with_exact_inputs = train(tmp_path, keys | {"export.dtype": "fp32", "optim.lr": 1e-5}, tokens)
    assert run_convert(run, tmp_path / "converted", "--to", "hf") == 0
    for folder in (run / "hf", tmp_path / "converted"):
        assert_close(hf_logits(folder, tokens), with_exact_inputs, atol=2e-3, rtol=0)
    exact = packed_logits(run / "hf_quantized", tokens, unrounded)
    assert_close(exact, with_exact_inputs, atol=2e-3, rtol=0)
    # In 30 layers, nearly every token has an input that the last bit of a sum rounds the other way.
    error = (packed_logits(run / "hf_quantized", tokens) - trained).norm()
    assert error <= 0.5 * (with_exact_inputs - trained).norm() + 2 * (exact - with_exact_inputs).norm()
