"""From the settings in someone's file, and the shapes of its tensors, to a checked `Architecture`."""

import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP, Architecture, over_limit
from nemo_kd.architecture.rotary import scaling_of
from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, POSITIONS, Shape
from nemo_kd.errors import UserError, refuse

T = TypeVar("T")

# Some or all of the fields of an Architecture. A field that the source doesn't give is absent.
ArchFields = dict[str, Any]

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# What a complete description (args, a NeMo 2 config) means by leaving a setting out.
DEFAULTS: ArchFields = {
    field.name: field.default
    for field in fields(Architecture)
    if field.default is not MISSING and field.name != "hybrid_override_pattern"  # ratios can stand for the pattern
}
_USUAL_LENGTH = 4096
# No tensor shows these, and no value is so usual that leaving one out could mean it. Each with an example.
_TO_BE_STATED = {
    "layernorm_epsilon": "1.0e-5",
    "normalization": "layernorm or layernorm1p",
    "activation": "swiglu, gelu or squared-relu",
    "position_embedding_type": "rope or none",
    "rotary_base": "10000",
    "rotary_percent": "1.0 or 0.5",
    "moe_router_topk": "2",
}


class Settings:
    """Typed access to a file's settings, with errors that name the file and the key.

    A key that is null counts as absent. It remembers which keys were asked for, so `get` alone marks one as known.
    """

    def __init__(self, values: object, where: object) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{where} should hold keys and values, and holds {values!r:.60}.")
        self.values: Mapping[str, Any] = values
        self.where = where
        self._read: set[str] = set()
        self._sections: dict[str, Settings] = {}

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values[key] if key in self.values else None  # noqa: SIM401  OmegaConf's `get` names no key
        return default if value is None else value

    def section(self, key: str) -> "Settings":
        return self._sections.setdefault(key, Settings(self.get(key, {}), f"{self.where} ({key})"))

    def spelling(self, *keys: str) -> str:
        """The first of these names for one setting that is given, or else the last."""
        return [*filter(self.__contains__, keys), keys[-1]][0]

    def read_all(self) -> Mapping[str, Any]:
        self._read.update(self.values)
        return self.values

    def unread(self) -> list[str]:
        """The keys that are given, and that nothing has asked for. One inside a section is `section.key`."""
        own = [key for key, value in self.values.items() if key not in self._read and value is not None]
        return own + [f"{name}.{key}" for name, section in self._sections.items() for key in section.unread()]

    def sequence(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key, []), list):
            raise self.error(key, "It must be a list.")
        return value

    def number(self, key: str, default: float | None = None) -> Any:
        if (value := self.get(key)) is None:
            return default
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value)):  # YAML reads 1e-5 as text
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.error(key, "It must be a number.")

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(Settings({key: each}, self.where).number(key, 0) for each in self.sequence(key))

    def integer(self, key: str, default: int | None = None) -> Any:
        if (number := self.number(key)) is None:
            return default
        if not number.is_integer():
            raise self.error(key, "It must be a whole number.")
        if advice := over_limit(key, int(number)):
            raise self.error(key, advice)
        return int(number)

    def flag(self, key: str, default: bool | None = None) -> Any:
        return self.choice(key, _FLAGS) if key in self else default

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        word = str(self.get(key, default)).strip().lower()
        if word not in choices:
            raise self.error(key, f"The supported values are {', '.join(choices)}.")
        return choices[word]

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self]:
            raise UserError(f"{self.where} lacks {', '.join(missing)}. Add {'them' if missing[1:] else 'it'}.")

    def allow_only(self, neutral: Mapping[str, object]) -> None:
        """Refuse each of these keys that is set to anything but its neutral value."""
        refuse(
            f"{self.where} has {key}={self.get(key)!r:.80}. That changes what the model computes, and isn't supported."
            for key, value in neutral.items()
            if key in self and self.get(key) != value and str(self.get(key)).lower() != str(value).lower()
        )

    def error(self, key: str, advice: str) -> UserError:
        return UserError(f"{self.where} has {key}={self.get(key)!r:.80}. {advice}")


def given(**fields: Any) -> ArchFields:
    return {name: value for name, value in fields.items() if value is not None}


def build(fields: ArchFields, where: object) -> Architecture:
    """Make a checked Architecture. Unless the fields say otherwise, heads are ungrouped and fill the width."""
    heads = fields["num_attention_heads"]
    usual: ArchFields = {"num_query_groups": heads, "kv_channels": fields["hidden_size"] // max(heads, 1)}
    if isinstance(scaling := fields.get("rope_scaling"), dict):  # as `asdict` leaves it
        fields = fields | {"rope_scaling": scaling_of(scaling)}
    arch = Architecture(**(usual | fields))
    refuse(f"{where}: {problem}" for problem in arch.problems())
    return arch


def lost_settings(arch: Architecture, read_back: ArchFields, where: object) -> list[str]:
    """The fields that didn't survive being written in someone's spelling and read again."""
    held = build(read_back, where)
    return [name for name, value in vars(held).items() if value != getattr(arch, name)]


def resolve(stated: ArchFields, shapes: Mapping[str, Shape], where: object) -> Architecture:
    """Take each setting from the files, or else from the tensors. A feature that neither names is absent."""
    if EMBEDDING not in shapes:
        raise UserError(f"{where} lacks the tensor {EMBEDDING}. Is it a whole checkpoint of a language model?")
    known = _shown_by_tensors(stated, shapes) | stated
    arch = build({"max_positions": _USUAL_LENGTH} | known, where)
    has_layer_norm, has_rope = arch.normalization == "LayerNorm", arch.position_embedding_type == "rope"
    has_effect = {
        "normalization": has_layer_norm,
        "activation": arch.has(MLP),
        "position_embedding_type": arch.has(MAMBA) and arch.has(ATTENTION),
        "rotary_base": has_rope,
        "rotary_percent": has_rope and has_layer_norm,  # as Nemotron and GPT-NeoX rotate only a part of each head
        "moe_router_topk": arch.num_moe_experts,
    }
    # The tensors show a LayerNorm, but not whether its gains are stored less one.
    settled = set(known) - ({"normalization"} if "layernorm_zero_centered_gamma" not in known else set())
    if lacking := [name for name in _TO_BE_STATED if name not in settled and has_effect.get(name, True)]:
        keys = ", ".join(f"{name} (such as {_TO_BE_STATED[name]})" for name in lacking)
        raise UserError(
            f"{where} doesn't say all that it computes. Add to its model_config.yaml, with the values that it was "
            f"trained with: {keys}. If it has RoPE scaling, partial rotation or a sliding window, add those too."
        )
    return arch


def _shown_by_tensors(stated: ArchFields, shapes: Mapping[str, Shape]) -> ArchFields:
    def first(pattern: str) -> Shape:
        return next((shape for name, shape in shapes.items() if re.search(pattern, name)), ())

    shown: ArchFields = {
        "vocab_size": shapes[EMBEDDING][0],
        "share_embeddings_and_output_weights": OUTPUT not in shapes,
        "normalization": "LayerNorm" if first(r"final_(layer)?norm\.bias") else "RMSNorm",
        "add_bias_linear": bool(first(r"linear_(proj|fc2)\.bias")),
        "add_qkv_bias": bool(first(r"linear_qkv\.bias")),
        "qk_layernorm": bool(first(r"q_layernorm\.weight")),
        "num_moe_experts": next(iter(first(r"router\.weight")), None),
        "mamba_num_heads": next(iter(first(r"mixer\.A_log")), None),
    }
    if POSITIONS in shapes:
        shown |= {"position_embedding_type": "learned_absolute", "max_positions": shapes[POSITIONS][0]}
    if fc1 := first(r"linear_fc1\.weight"):
        shown["gated_linear_unit"] = fc1[0] == 2 * stated["ffn_hidden_size"]
    qkv, projection = first(r"linear_qkv\.weight"), first(r"linear_proj\.weight")
    if qkv and projection and (channels := projection[-1] // max(stated["num_attention_heads"], 1)):
        shown |= {"kv_channels": channels, "num_query_groups": (qkv[0] - projection[-1]) // (2 * channels)}
    if first(r"\.mixer\."):
        symbols = {"mixer": MAMBA, "self_attention": ATTENTION, "mlp": MLP}
        matches = (re.match(r"decoder\.layers\.(\d+)\.(mixer|self_attention|mlp)\.", name) for name in shapes)
        blocks = {int(match[1]): symbols[match[2]] for match in matches if match}
        shown["hybrid_override_pattern"] = "".join(blocks.get(layer, MAMBA) for layer in range(stated["num_layers"]))
    return shown
