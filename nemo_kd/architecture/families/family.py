"""What a Hugging Face model family says about itself, and reading a `config.json` by it."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from nemo_kd.architecture.description import Activation, Architecture
from nemo_kd.architecture.settings import ArchFields, Settings, build, lost_settings
from nemo_kd.errors import UserError, listed

logger = logging.getLogger(__name__)

ConfigJson = dict[str, Any]
ModuleNames = dict[str, tuple[str, ...]]
"""For each of Megatron's modules, Hugging Face's that it fuses, in order. `{}` is a layer's or an expert's index."""

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "squared_relu",
}
ACTIVATION_NAMES = {ours: theirs for theirs, ours in reversed(ACTIVATIONS.items())}

# In any family, transformers computes something else, or reads other files, unless these have this value.
NEUTRAL: dict[str, object] = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
    "compression_config": {},
    "configuration_files": None,
    "transformers_weights": None,
}

_INERT = {
    "about the files": """model_type architectures transformers_version dtype torch_dtype name_or_path tokenizer_class
        task_specific_params finetuning_task is_llama_config transformers.js_config unsloth_version unsloth_fixed""",
    "about a classifier's outputs": "id2label label2id num_labels problem_type",
    "about how to compute it": """use_cache attn_implementation experts_implementation pretraining_tp return_dict
        use_return_dict output_attentions output_hidden_states output_router_logits chunk_size_feed_forward
        gradient_checkpointing torchscript use_bfloat16 tf_legacy_loss reorder_and_upcast_attn chunk_size
        residual_in_fp32""",
    "about training": """initializer_range attention_dropout attn_pdrop embd_pdrop resid_pdrop hidden_dropout
        classifier_dropout router_aux_loss_coef router_jitter_noise rescale_prenorm_residual time_step_min
        time_step_max time_step_floor""",
    "about generating": """max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty
        temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
        encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
        exponential_decay_length_penalty suppress_tokens begin_suppress_tokens prefix cache_implementation""",
    "about other classes": """is_decoder tie_encoder_decoder summary_type summary_use_proj summary_activation
        summary_proj_to_labels summary_first_dropout summary_last_dropout""",
    "shown by the tensors, where a family doesn't read it": "attention_bias mlp_bias expand intermediate_size",
    "left over from other code": "n_ctx rope_interleaved use_mrope max_window_layers rms_norm time_step_rank",
}
_FOR_THE_CACHE = ("sliding_window", "attention_chunk_size")
INERT = frozenset(key for keys in _INERT.values() for key in keys.split())


@dataclass(frozen=True)
class Family:
    model_type: str
    class_prefix: str
    read_config: Callable[[Settings], ArchFields]
    write_config: Callable[[Architecture], ConfigJson]
    modules: ModuleNames
    _: KW_ONLY
    language_model_suffix: str = "ForCausalLM"
    has_classifier: bool = True  # whether `...ForSequenceClassification` exists
    base_prefix: str = "model."  # a checkpoint of the bare base model leaves it out
    transposed: bool = False  # whether the layers' matrices are stored as [in, out]
    loads_in_5: Callable[[Architecture], bool] = lambda arch: True  # transformers 5 refuses some sizes that 4.57 takes
    is_widely_loaded: bool = True  # whether it may stand in for a family that transformers 5 would refuse

    def differences(self, arch: Architecture) -> list[str]:
        """The settings that this family's config would lose. A family holds what survives the round trip."""
        try:
            written = Settings(self.write_config(arch), self.model_type)
            return lost_settings(arch, self.read_config(written), self.model_type)
        except UserError:
            return [field.name for field in fields(arch)]


def read_architecture(family: Family, config: Settings) -> Architecture:
    """Each key of the config is read, refused, known to have no effect, or named to the user."""
    config.allow_only(NEUTRAL)
    arch = build(family.read_config(config), config.where)
    _check_layer_types(config, arch)
    own_code = any(name.startswith("AutoModel") for name in config.section("auto_map").read_all())
    unknown = unknown_keys(config)
    if own_code and unknown:
        raise config.error(
            "auto_map",
            f"That code is never run here, and {listed(unknown)} may be its settings. If transformers' own "
            f"{family.class_prefix} computes the same model, remove auto_map.",
        )
    if cached := [key for key in _FOR_THE_CACHE if key in unknown and config.values[key] is not None]:
        logger.warning(
            f"{config.where} has {cached[0]}, which {family.class_prefix} follows only in its cache, as it generates. "
            "Training attends to every token, as its forward pass does, and so will the export when it generates."
        )
    if unknown := [key for key in unknown if key not in cached] + (["auto_map"] if own_code else []):
        logger.warning(
            f"{config.where} has keys that transformers' own {family.class_prefix} doesn't compute with. They have no "
            f"effect here either, and exports leave them out: {', '.join(unknown)}."
        )
    return arch


def unknown_keys(config: Settings) -> list[str]:
    unread = (key for key in config.unread() if key not in INERT)
    return [key for key in unread if not key.startswith("_") and not key.endswith("_token_id")]


def _check_layer_types(config: Settings, arch: Architecture) -> None:
    """Caches and servers follow this list even in families whose layers don't."""
    kinds = ["linear_attention"] * arch.num_layers if arch.hybrid_override_pattern else layer_types(arch)
    stated = [{"mamba": "linear_attention"}.get(str(kind), kind) for kind in config.sequence("layer_types")]
    if stated and stated != kinds and not (len(set(kinds)) == 1 and all(kind == kinds[0] for kind in stated)):
        found = " or ".join(dict.fromkeys(kinds))
        raise config.error("layer_types", f"By the other keys, each of the {len(kinds)} layers is {found}.")


def read_windows(config: Settings, usual: Iterable[bool], default: int | None = 4096) -> ArchFields:
    """A model may have its window in only some layers. `usual` says in which, unless the config has `layer_types`."""
    kinds = config.sequence("layer_types") or [SLIDING if slides else FULL for slides in usual]
    window = config.integer("sliding_window") if "sliding_window" in config.values else default  # null turns it off
    full = tuple(layer for layer, kind in enumerate(kinds) if kind != SLIDING)
    return {"sliding_window": window if SLIDING in kinds else None, "full_attention_layers": full}


def layer_numbers(config: Settings) -> range:
    return range(config.integer("num_hidden_layers", 0))


def layer_types(arch: Architecture) -> list[str]:
    return [SLIDING if arch.window(layer) else FULL for layer in range(arch.num_layers)]
