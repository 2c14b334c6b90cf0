"""The config object in a NeMo 2 checkpoint. A class or function appears as `{"_target_": "its.path"}`."""

from dataclasses import asdict
from typing import Any

from nemo_kd.architecture.description import Activation, Architecture
from nemo_kd.architecture.dialects.core import NORMALIZATIONS, POSITION_TYPES, read_core, write_core
from nemo_kd.architecture.rotary import Llama3RopeScaling, RopeScaling, scaling_of
from nemo_kd.architecture.settings import ArchFields, Settings, given
from nemo_kd.errors import UserError

_MODELS = "nemo.collections.llm.gpt.model"
# Classes elsewhere change the model in code (Gemma scales its embeddings), which no setting shows.
_PLAIN_MODULES = ("base", "llama", "mistral", "mixtral", "qwen2", "qwen3", "nemotron", "ssm")
# Our own class, for the models that need any of these. NeMo opens it where this package is installed.
_EXTENDED = "nemo_kd.modeling.extended.ExtendedGPTConfig"
_EXTRA_NUMBERS = ("local_rotary_base", "attn_logit_softcapping", "final_logit_softcapping")
_EXTRA_FLAGS = ("scales_embedding", "post_norms")
_EXTRAS = (*_EXTRA_NUMBERS, *_EXTRA_FLAGS, "moe_shared_expert_intermediate_size")

_ACTIVATIONS: dict[Activation, str] = {
    "silu": "torch.nn.functional.silu",
    "gelu": "torch.nn.functional.gelu",
    "relu": "torch.nn.functional.relu",
    "gelu_tanh": "nemo.collections.llm.fn.activation.openai_gelu",
    "squared_relu": "megatron.core.activations.squared_relu",
}
_BY_FUNCTION = {path.rpartition(".")[2]: name for name, path in _ACTIVATIONS.items()} | {"fast_gelu": "gelu_tanh"}

_GPT_DEFAULTS = {
    "normalization": "LayerNorm",
    "activation_func": {"_target_": _ACTIVATIONS["gelu"]},
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "position_embedding_type": "learned_absolute",
    "share_embeddings_and_output_weights": True,
    "seq_length": 1024,
}
_LLAMA_DEFAULTS = {"activation_func": {"_target_": _ACTIVATIONS["silu"]}, "seq_length": 4096}
_LLAMA31_DEFAULTS = _LLAMA_DEFAULTS | {"num_query_groups": 8, "scale_factor": 8.0}
# io.json leaves out what equals the class's default; model.yaml lists everything.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    f"{_MODELS}.base.GPTConfig": _GPT_DEFAULTS,
    _EXTENDED: _GPT_DEFAULTS,
    f"{_MODELS}.llama.LlamaConfig": _LLAMA_DEFAULTS,
    f"{_MODELS}.llama.Llama3Config": _LLAMA_DEFAULTS | {"num_query_groups": 8},
    f"{_MODELS}.llama.Llama31Config": _LLAMA31_DEFAULTS,
}


def read_config(config: Settings) -> ArchFields:
    module, _, name = str(config.get("_target_")).rpartition(".")
    is_plain = module in [f"{_MODELS}.{plain}" for plain in _PLAIN_MODULES] and not name.startswith("Llama4")
    if not (is_extended := config.get("_target_") == _EXTENDED) and not is_plain:
        raise UserError(
            f"{config.where} describes a {module}.{name}, which isn't supported. "
            f"The supported configs are those of NeMo's modules {', '.join(_PLAIN_MODULES)}."
        )
    config.require("num_layers", "hidden_size", "num_attention_heads")
    function = Settings({"activation_func": _function_name(config.get("activation_func"))}, config.where)
    activation = function.choice("activation_func", _BY_FUNCTION)
    if activation == "gelu" and config.flag("bias_activation_fusion"):  # the fused kernel is the tanh form
        activation = "gelu_tanh"
    fields = given(
        ffn_hidden_size=4 * config.integer("hidden_size"),
        num_query_groups=config.integer("num_query_groups", config.integer("num_attention_heads")),
        vocab_size=config.integer("vocab_size"),
        max_positions=config.integer("seq_length"),
        normalization=config.choice("normalization", NORMALIZATIONS, "rmsnorm"),
        layernorm_epsilon=config.number("layernorm_epsilon"),
        layernorm_zero_centered_gamma=config.flag("layernorm_zero_centered_gamma"),
        activation=activation,
        gated_linear_unit=config.flag("gated_linear_unit", True),
        add_bias_linear=config.flag("add_bias_linear", False),
        add_qkv_bias=config.flag("add_qkv_bias", False),
        qk_layernorm=False,
        share_embeddings_and_output_weights=config.flag("share_embeddings_and_output_weights", False),
        position_embedding_type=config.choice("position_embedding_type", POSITION_TYPES, "rope"),
        rotary_percent=config.number("rotary_percent"),
        seq_len_interpolation_factor=config.number("seq_len_interpolation_factor"),
    )
    if "scale_factor" in config:
        fields["rope_scaling"] = Llama3RopeScaling(
            factor=config.number("scale_factor"),
            low_freq_factor=config.number("low_freq_factor", 1.0),
            high_freq_factor=config.number("high_freq_factor", 4.0),
            original_length=config.integer("old_context_len", 8192),
        )
    if is_extended:
        fields |= {key: config.number(key) for key in _EXTRA_NUMBERS}
        fields |= {key: config.flag(key, False) for key in _EXTRA_FLAGS}
        fields["rope_scaling"] = _read_scaling(config)
    return fields | read_core(config, gates_shared_expert=is_extended)


def _read_scaling(config: Settings) -> RopeScaling | None:
    values = {key: value for key, value in config.section("rope_scaling").values.items() if not key.startswith("_")}
    try:
        return scaling_of(values) if values else None
    except TypeError as error:
        raise config.error("rope_scaling", "Those are not the settings of any kind of scaling.") from error


def _extras(arch: Architecture) -> list[str]:
    """The settings for which none of NeMo's own configs has a place."""
    scaled = arch.rope_scaling and not isinstance(arch.rope_scaling, Llama3RopeScaling)
    return [name for name in _EXTRAS if getattr(arch, name)] + ["rope_scaling"] * bool(scaled)


def write_model(arch: Architecture, dtype: str) -> dict[str, Any]:
    """The model object, with every setting stated and no fusion that needs Transformer Engine or Apex."""
    config = write_core(arch) | {
        "_target_": f"{_MODELS}.base.GPTConfig",
        "seq_length": arch.max_positions,
        "layernorm_epsilon": arch.layernorm_epsilon,
        "layernorm_zero_centered_gamma": arch.layernorm_zero_centered_gamma,
        "activation_func": {"_target_": _ACTIVATIONS[arch.activation], "_call_": False},
        "gated_linear_unit": arch.gated_linear_unit,
        "share_embeddings_and_output_weights": arch.share_embeddings_and_output_weights,
        "seq_len_interpolation_factor": arch.seq_len_interpolation_factor,
        "params_dtype": {"_target_": f"torch.{dtype}", "_call_": False},
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        **dict.fromkeys(["apply_rope_fusion", "bias_activation_fusion", "masked_softmax_fusion"], False),
        "persist_layer_norm": False,
    }
    config |= given(softmax_scale=arch.softmax_scale)
    if arch.hybrid_override_pattern:
        if lost := [*["rope_scaling"] * bool(arch.rope_scaling), *_extras(arch)]:
            raise UserError(
                f"NeMo's hybrid models would ignore {lost[0]}. Use another format, or for a student from random "
                f"weights, set student.architecture.{lost[0]}={'false' if lost[0] in _EXTRA_FLAGS else 'null'}."
            )
        config |= {"_target_": f"{_MODELS}.ssm.SSMConfig", "is_hybrid_model": True}
        return {"_target_": f"{_MODELS}.ssm.MambaModel", "config": config}
    config["vocab_size"] = arch.vocab_size
    scaling = arch.rope_scaling
    if _extras(arch):
        config |= {name: getattr(arch, name) for name in _EXTRAS} | {"_target_": _EXTENDED}
        config["rope_scaling"] = scaling and {
            "_target_": f"{scaling.__module__}.{type(scaling).__name__}",
            **asdict(scaling),
        }
    elif isinstance(scaling, Llama3RopeScaling):
        config |= {
            "_target_": f"{_MODELS}.llama.Llama31Config",
            "scale_factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "old_context_len": scaling.original_length,
        }
    return {"_target_": f"{_MODELS}.base.GPTModel", "config": config}


def _function_name(reference: object) -> str:
    return str(reference.get("_target_") if isinstance(reference, dict) else reference).rpartition(".")[2]
