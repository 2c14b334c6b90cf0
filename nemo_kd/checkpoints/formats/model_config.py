"""A `model_config.yaml` in a checkpoint's folder, whose word on the architecture is final."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_kd.architecture.dialects import nemo1
from nemo_kd.architecture.settings import DEFAULTS, Settings
from nemo_kd.checkpoints.assemble import Found
from nemo_kd.errors import UserError, first_line
from nemo_kd.files.text import read_yaml

NAME = "model_config.yaml"
_DEEPEST = 32  # OmegaConf takes a dozen frames of the stack for each level
_TOKENIZER_KEYS = ("model", "tokenizer_model", "vocab_file")
_TOKENIZER_PATHS = [(*block, "tokenizer", key) for block in ((), ("model",)) for key in _TOKENIZER_KEYS]

# NeMo built the model of a file that it saved itself with these at their defaults, and with GELU.
_NEMO_DEFAULTS = (
    *("rotary_base", "rotary_percent", "rotary_interleaved", "seq_len_interpolation_factor", "rope_scaling"),
    *("sliding_window", "layernorm_zero_centered_gamma", "moe_router_pre_softmax", "moe_router_topk"),
    "layernorm_epsilon",
)


@contextmanager
def open_model_config(file: Path) -> Iterator[Settings]:
    """The settings of a saved config, or of a training config's `model:` block.

    A value is resolved when it is asked for, since most are of no concern here and some can't be resolved.
    """
    document = read_yaml(file, of_a_model=True)
    nested = document.get("num_layers") is None and isinstance(document.get("model"), dict)
    try:
        root = OmegaConf.create(_without_resolvers(document))
        yield Settings(root["model"] if nested else root, file)
    except OmegaConfBaseException as error:
        raise UserError(f"{file}: {error.full_key} can't be resolved: {first_line(error)} Write its value.") from error


def apply_model_config(found: Found, *folders: Path) -> None:
    file = next((folder / NAME for folder in folders if (folder / NAME).is_file()), None)
    if file is None:
        if not found.settings:
            raise UserError(
                f"{found.path} doesn't describe its architecture. Put a {NAME} beside the weights, "
                f"with at least {', '.join(nemo1.REQUIRED)}."
            )
        return
    with open_model_config(file) as config:
        if "nemo_version" in config:
            found.settings = {name: DEFAULTS[name] for name in _NEMO_DEFAULTS} | {"activation": "gelu"} | found.settings
        found.settings |= nemo1.read_config(config)
        found.tokenizer = found.tokenizer or _tokenizer(config.section("tokenizer"), file.parent)


def _tokenizer(block: Settings, folder: Path) -> Path | str | None:
    """A `.nemo` holds the files as `nemo:<hash>_tokenizer.model`; a training config has paths, or nothing."""
    for key in _TOKENIZER_KEYS:
        named = Path(str(block.get(key, "")).removeprefix("nemo:"))
        if file := next((file for file in (folder / named.name, named) if file.is_file()), None):
            return file
    return str(block.get("type")) if block.get("library") == "huggingface" and "type" in block else None


def _without_resolvers(value: Any, path: tuple[str, ...] = ()) -> Any:
    """`${.other_key}` stays. `${oc.env:NAME}` and its like would call functions, and become plain text.

    So does a value with several references, as a chain of those grows exponentially. A tokenizer's path may have a few.
    """
    if len(path) > _DEEPEST:
        raise UserError(f"{NAME} is nested too deeply at {path[0]}, over the limit of {_DEEPEST} levels. Check it.")
    if isinstance(value, Mapping):
        return {str(key): _without_resolvers(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_resolvers(item, (*path, "")) for item in value]
    most = 3 if path in _TOKENIZER_PATHS else 1
    if isinstance(value, str) and (value.count("${") > most or ":" in value.partition("${")[2]):
        return value.replace("${", "$ {")
    return value if value is None or isinstance(value, str | int | float) else str(value)
