"""A `model_config.yaml` in a checkpoint's folder, whose word on the architecture is final."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_kd.architecture.dialects import nemo1
from nemo_kd.architecture.resolve import DEFAULTS
from nemo_kd.architecture.settings import Settings
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.errors import UserError
from nemo_kd.files.text import read_yaml

NAME = "model_config.yaml"

# NeMo built the model of a file that it saved itself with these at their defaults, whatever a student has.
_NEMO_DEFAULTS = (
    *("rotary_base", "rotary_percent", "rotary_interleaved", "seq_len_interpolation_factor", "rope_scaling"),
    *("sliding_window", "layernorm_zero_centered_gamma", "moe_router_pre_softmax"),
)


def read_model_config(file: Path) -> Settings:
    """The settings of a saved config, or of a training config's `model:` block."""
    document = read_yaml(file, of_a_model=True)
    nested = document.get("num_layers") is None and isinstance(document.get("model"), dict)
    try:
        root = OmegaConf.create(_without_resolvers(document))
    except OmegaConfBaseException as error:
        raise UserError(f"{file} can't be read: {str(error).splitlines()[0]}.") from error
    return Settings(_Interpolated(root["model"] if nested else root, file), file)


def apply_model_config(found: Found, *folders: Path) -> None:
    file = next((folder / NAME for folder in folders if (folder / NAME).is_file()), None)
    if file is None:
        if not found.settings:
            raise UserError(
                f"{found.path} doesn't describe its architecture. Put a {NAME} beside the weights, "
                f"with at least {', '.join(nemo1.REQUIRED)}."
            )
        return
    config = read_model_config(file)
    if "nemo_version" in config:
        found.settings = {name: DEFAULTS[name] for name in _NEMO_DEFAULTS} | found.settings
    found.settings |= nemo1.read_config(config)
    found.tokenizer = found.tokenizer or _tokenizer(config.section("tokenizer"), file.parent)


def _tokenizer(block: Settings, folder: Path) -> Path | str | None:
    """A `.nemo` holds the files as `nemo:<hash>_tokenizer.model`; a training config has paths, or nothing."""
    for key in ("model", "tokenizer_model", "vocab_file"):
        named = Path(str(block.get(key, "")).removeprefix("nemo:"))
        if file := next((file for file in (folder / named.name, named) if file.is_file()), None):
            return file
    return str(block.get("type")) if block.get("library") == "huggingface" and "type" in block else None


def _without_resolvers(value: Any) -> Any:
    """`${.other_key}` stays. `${oc.env:NAME}` and its like would call functions, and become plain text."""
    if isinstance(value, Mapping):
        return {str(key): _without_resolvers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_resolvers(item) for item in value]
    if isinstance(value, str) and "${" in value and ":" in value.partition("${")[2]:
        return value.replace("${", "$ {")
    return value if value is None or isinstance(value, str | int | float) else str(value)


class _Interpolated(Mapping[str, Any]):
    """Resolves a value when it is asked for, since most settings are of no concern here and some can't resolve."""

    def __init__(self, node: Any, file: Path) -> None:
        self._node, self._file = node, file

    def __getitem__(self, key: str) -> Any:
        if key not in self._node.keys():  # noqa: SIM118  `in` would resolve it
            raise KeyError(key)
        try:
            value = None if OmegaConf.is_missing(self._node, key) else self._node[key]
            if isinstance(value, DictConfig):
                return _Interpolated(value, self._file)
            return OmegaConf.to_container(value, resolve=True) if isinstance(value, ListConfig) else value
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"{self._file}: {key} can't be resolved ({reason}). Write its value there.") from error

    def __iter__(self) -> Iterator[str]:
        return iter(self._node.keys())

    def __len__(self) -> int:
        return len(self._node)
