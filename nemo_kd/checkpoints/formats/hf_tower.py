"""The text model within a vision-language checkpoint."""

import re
from typing import Any

from nemo_kd.architecture.settings import Settings

VISION = "vision tower"
# For each kind of checkpoint, its text model's family, and the sizes that the published files leave to their defaults.
_TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text", "num_attention_heads": 8, "vocab_size": 262208}
    | {"max_position_embeddings": 131072},
    "mistral3": {"model_type": "mistral"},
    "qwen2_vl": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen2_5_vl": {"model_type": "qwen2", "rope_theta": 1e6},
    "qwen3_vl": {"model_type": "qwen3", "rope_theta": 5e6},
}
_FROM_OUTSIDE = (
    *("tie_word_embeddings", "quantization_config", "auto_map"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
_OF_IMAGES = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_OF_TEXT = re.compile(r"^language_model\.(?=model\.|lm_head\.)|(?<=^model\.)language_model\.")


def text_settings(config: Settings) -> Settings | None:
    """The config as that of a language model, or None if this is no vision-language model that is known here."""
    if (usual := _TOWERS.get(kind := str(config.get("model_type")))) is None:
        return None
    # Qwen's first files have the text's settings at the top.
    inner = config.section("text_config").values or {k: v for k, v in config.values.items() if k != "vision_config"}
    values = usual | {key: config.get(key) for key in _FROM_OUTSIDE if key in config}
    values |= {key: value for key, value in inner.items() if value is not None or key not in _FROM_OUTSIDE}
    # As in transformers, the stop tokens outside prevail. Gemma 3 lists the end of a turn only there.
    values |= {"architectures": None, "eos_token_id": config.get("eos_token_id", values.get("eos_token_id"))}
    if kind.startswith("qwen"):
        values["model_type"] = usual["model_type"]
        values |= {key: _on_text(config, values[key]) for key in ("rope_scaling", "rope_parameters") if values.get(key)}
    return Settings(values, f"{config.where} (its text model)")


def _on_text(config: Settings, rope: object) -> dict[str, Any]:
    """Qwen's channels rotate by time, height or width. A token of text has the same position in all three."""
    values = Settings(rope, config.where).values
    return {key: "default" if value == "mrope" else value for key, value in values.items() if "mrope" not in key}


def text_name(name: str) -> str | None:
    """A tensor's name in the text model alone, or None for one that only images pass through."""
    return None if _OF_IMAGES.match(name) else _OF_TEXT.sub("", name)
