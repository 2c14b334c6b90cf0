"""The `args` that Megatron-LM saves in a checkpoint."""

from typing import Any

from nemo_kd.architecture.description import Activation, Architecture
from nemo_kd.architecture.dialects.core import LLAMA31_SCALING, NORMALIZATIONS, POSITION_TYPES, read_core, write_core
from nemo_kd.architecture.rotary import Llama3RopeScaling
from nemo_kd.architecture.settings import ArchFields, Settings, given, lost_settings

# The legacy model class reads none of these.
_CORE_ONLY = (
    *("rotary_base", "rotary_interleaved", "rope_scaling", "layers_without_rope"),
    *("sliding_window", "qk_layernorm"),
)


def read_args(args: Settings, *, legacy: bool) -> ArchFields:
    """What Megatron-LM would build from these args. A flag that an old release didn't have is off."""
    args.require("num_layers", "hidden_size", "num_attention_heads")
    args.allow_only({"quick_geglu": False, "retro_add_retriever": False})
    positions = args.choice("position_embedding_type", POSITION_TYPES, "learned_absolute")
    if args.flag("use_rotary_position_embeddings"):
        positions = "rope"
    elif positions == "learned_absolute" and not args.flag("add_position_embedding", True):
        positions = "none"
    bias = args.flag("add_bias_linear", True) and not args.flag("disable_bias_linear")
    grouped = args.flag("group_query_attention")
    fields = given(
        ffn_hidden_size=4 * args.integer("hidden_size"),
        num_query_groups=args.integer("num_query_groups" if grouped else "num_attention_heads"),
        max_positions=args.integer("max_position_embeddings"),
        normalization=args.choice("normalization", NORMALIZATIONS, "layernorm"),
        layernorm_epsilon=args.number("norm_epsilon", args.number("layernorm_epsilon")),
        layernorm_zero_centered_gamma=args.flag("apply_layernorm_1p"),
        activation=_read_activation(args, legacy, bias),
        gated_linear_unit=args.flag("swiglu", False),
        add_bias_linear=bias,
        add_qkv_bias=args.flag("add_qkv_bias", False),
        qk_layernorm=False,
        share_embeddings_and_output_weights=not args.flag("untie_embeddings_and_output_weights"),
        position_embedding_type=positions,
        rotary_percent=args.number("rotary_percent"),
        seq_len_interpolation_factor=args.number("rotary_seq_len_interpolation_factor"),
    )
    if args.flag("use_rope_scaling"):
        fields["rope_scaling"] = Llama3RopeScaling(factor=args.number("rope_scaling_factor", 8.0), **LLAMA31_SCALING)
    if args.get("tokenizer_type") == "NullTokenizer" and "vocab_size" in args:
        fields["vocab_size"] = args.integer("vocab_size") + 1  # it adds an end-of-document token
    fields |= read_core(args, experts_key="num_experts")
    if legacy:
        args.allow_only({"num_experts": None})
        fields |= {name: getattr(Architecture, name) for name in _CORE_ONLY}
        if fields["normalization"] == "RMSNorm":
            fields["layernorm_zero_centered_gamma"] = False
    return fields


def write_args(arch: Architecture, *, legacy: bool) -> dict[str, Any]:
    tanh = arch.activation == "gelu_tanh"
    args = write_core(arch, experts_key="num_experts") | {
        "encoder_num_layers": arch.num_layers,
        "group_query_attention": arch.num_query_groups != arch.num_attention_heads,
        "max_position_embeddings": arch.max_positions,
        "seq_length": arch.max_positions,
        "encoder_seq_length": arch.max_positions,
        "norm_epsilon": arch.layernorm_epsilon,
        "apply_layernorm_1p": arch.layernorm_zero_centered_gamma,
        "swiglu": arch.activation == "silu",
        "squared_relu": arch.activation == "squared_relu",
        "bias_gelu_fusion": tanh and arch.add_bias_linear,
        "openai_gelu": tanh and not arch.add_bias_linear and legacy,
        "untie_embeddings_and_output_weights": not arch.share_embeddings_and_output_weights,
        "use_rotary_position_embeddings": arch.position_embedding_type == "rope",
        "add_position_embedding": arch.position_embedding_type != "rope",
        "rotary_seq_len_interpolation_factor": arch.seq_len_interpolation_factor,
        "use_rope_scaling": isinstance(arch.rope_scaling, Llama3RopeScaling),
        "rope_scaling_factor": getattr(arch.rope_scaling, "factor", 8.0),
        "is_hybrid_model": arch.hybrid_override_pattern is not None,
    }
    if float(arch.rotary_base).is_integer():
        args["rotary_base"] = int(arch.rotary_base)
    return args


def ignored_settings(arch: Architecture, *, legacy: bool) -> list[str]:
    """The settings that Megatron-LM has no flag for, or that the model class would not read."""
    if legacy and (unknown := [name for name in ("num_moe_experts", "hybrid_override_pattern") if getattr(arch, name)]):
        return unknown
    fields = read_args(Settings(write_args(arch, legacy=legacy), "args"), legacy=legacy)
    return lost_settings(arch, fields | {"vocab_size": arch.vocab_size}, "args")


def _read_activation(args: Settings, legacy: bool, bias: bool) -> Activation:
    if legacy and args.flag("openai_gelu"):  # Megatron-Core ignores this flag
        return "gelu_tanh"
    if args.flag("swiglu"):
        return "silu"
    if args.flag("squared_relu"):
        return "squared_relu"
    return "gelu_tanh" if bias and args.flag("bias_gelu_fusion") else "gelu"  # the fused kernel is the tanh form
