"""Opening a Hugging Face folder for `transformers` to run, from its config and its headers."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import over_limit
from nemo_kd.architecture.families import FAMILIES
from nemo_kd.architecture.families.family import NEUTRAL
from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import multiplied_parameters, parameter_count
from nemo_kd.backends.transformers.respelling import config_in_4
from nemo_kd.checkpoints.formats.hf import generation_settings
from nemo_kd.checkpoints.formats.hf_weights import read_files
from nemo_kd.checkpoints.model import Identity, Model
from nemo_kd.checkpoints.storage.stored import Stored, read_json
from nemo_kd.errors import UserError, first_line
from nemo_kd.files.cache import HASHES
from nemo_kd.files.hashing import Stretch, digest

log = logging.getLogger(__name__)

_NOT_FOLLOWED = ("is_causal", "is_encoder_decoder", "configuration_files", "transformers_weights")
_ABOUT_THE_FILES = ("_name_or_path", "transformers_version")
_NO_LIMIT = 2**20  # positions, for a model whose config names none


@dataclass(frozen=True, kw_only=True)
class TransformersArchitecture(Architecture):
    """The sizes that a plan needs. No model is ever built from them, and they name no tensors."""

    backend = "transformers"

    parameters: int
    multiplied: int
    builds_scores: bool  # whether its attention makes a score for each pair of tokens


parameter_count.register(TransformersArchitecture, lambda arch: arch.parameters)
multiplied_parameters.register(TransformersArchitecture, lambda arch: arch.multiplied)


def check_config(config: Settings) -> None:
    """Refuse, before any weights are downloaded, a model that `transformers` has no class of its own for."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config.require("model_type")
    if str(config.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise config.error(
            "model_type",
            f"transformers {transformers.__version__} has no causal language model of that type, and a model's own "
            "code is never run. Choose another model, or a release of transformers that has it.",
        )
    config.allow_only({key: NEUTRAL[key] for key in _NOT_FOLLOWED})
    classes = [str(name) for name in config.sequence("architectures")]
    if any(name.endswith(("Classification", "QuestionAnswering", "MaskedLM")) for name in classes):
        raise config.error("architectures", "That is no causal language model, which distillation needs.")
    for settings in (config, config.section("text_config")):
        for key, value in settings.values.items():
            if reason := over_limit(key, value):
                raise settings.error(key, reason)


def read_model(folder: Path, tokenizer_dir: Path | None, cache_dir: Path) -> Model:
    """It offers no tensors."""
    settings = read_json(folder / "config.json")
    check_config(settings)
    if (folder / "modelopt_state.pth").exists():
        raise UserError(f"{folder} has ModelOpt's quantizers, which transformers would leave out. Use its checkpoint.")
    identity = identity_of(folder, cache_dir)
    stored, _ = read_files(folder)
    with blaming(folder):
        model = _without_weights(config := load_config(folder))
        architecture = _architecture(model, config.get_text_config())
        _check_tied(folder, model, stored)
        _check_scaled(folder, model)
    if "auto_map" in settings:
        log.warning(f"{folder} has code of its own, which is never run. transformers' {type(model).__name__} runs it.")
    return Model(
        architecture=architecture,
        tensors={},
        dtype=max(stored.values(), key=lambda tensor: math.prod(tensor.shape)).dtype,
        format="hf",
        path=folder,
        tokenizer_dir=tokenizer_dir,
        generation_config=generation_settings(folder),
        identity=identity,
        hf_settings={"eos_token_id": settings.get("eos_token_id", settings.section("text_config").get("eos_token_id"))},
    )


def may_stand_in(folder: Path) -> bool:
    """A native family refuses a model whose own code may compute something else. That holds for `transformers` too."""
    settings = read_json(folder / "config.json")
    return not ("auto_map" in settings and str(settings.get("model_type")) in FAMILIES)


def identity_of(folder: Path, cache_dir: Path) -> Identity:
    """Reads the files' headers, and so refuses one that is cut off or holds anything but tensors."""
    settings = read_json(folder / "config.json").values
    tensors, _ = read_files(folder)
    spans = (span for name in sorted(tensors) for span in tensors[name].spans)
    return Identity(
        digest(sorted((key, value) for key, value in settings.items() if key not in _ABOUT_THE_FILES), sorted(tensors)),
        tuple(dict.fromkeys(Stretch(span.path, span.start, span.size) for span in spans)),
        cache_dir / HASHES,
    )


def load_config(folder: Path) -> Any:
    """With the attention that computes the model as it was trained, and nothing that would fetch a kernel."""
    import transformers

    if transformers.__version__.startswith("4."):
        config = config_in_4(read_json(folder / "config.json"))
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    has_sdpa = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which SDPA silently leaves out
    config._attn_implementation = "sdpa" if has_sdpa and not caps_scores else "eager"
    if (quantization := getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        quantization["dequantize"] = True
    return config


@contextlib.contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """`transformers` answers a config or files that it can't use with any kind of exception."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UserError(f"transformers can't run {folder}: {first_line(error)}") from error


def _without_weights(config: Any) -> Any:
    import accelerate
    import transformers

    kind, text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config.get_text_config()
    config = text if kind.config_class is type(text) else config  # as `from_pretrained` takes a model's text part
    with contextlib.suppress(NotImplementedError), torch.device("meta"):
        return kind._from_config(config)
    with accelerate.init_empty_weights():  # slower, for a class that reads its own buffers as it is built
        return kind._from_config(config)


def _check_tied(folder: Path, model: Any, stored: dict[str, Stored]) -> None:
    """Of two tensors that the config ties, transformers 4.57 drops one, and 5 keeps both."""
    embedding = model.get_input_embeddings().weight
    parameters = model.named_parameters(remove_duplicate=False)
    ends = {".".join(name.split(".")[-2:]) for name, weight in parameters if weight is embedding}
    names = [name for name in stored if name.endswith(tuple(ends)) and stored[name].shape == embedding.shape]
    if len(ends) > 1 and any(not stored[name].load().equal(stored[names[0]].load()) for name in names[1:]):
        raise UserError(
            f"{folder}: {' and '.join(names)} differ, and config.json ties them. To use both, set each "
            "tie_word_embeddings there to false."
        )


def _check_scaled(folder: Path, model: Any) -> None:
    scaling = getattr(model.config.get_text_config(), "rope_scaling", None) or {}
    built = {str(layer.rope_type) for layer in model.modules() if hasattr(layer, "rope_type")}
    if built == {"default"} and (kind := scaling.get("rope_type", scaling.get("type", "default"))) != "default":
        raise UserError(
            f"{folder}/config.json has a {kind} scaling in rope_parameters or rope_scaling, which transformers' "
            f"{type(model).__name__} leaves out. Remove it if the model was trained without it."
        )


def _architecture(model: Any, config: Any) -> TransformersArchitecture:
    rows, width = model.get_output_embeddings().weight.shape
    counts = (getattr(config, key, None) for key in ("num_local_experts", "n_routed_experts", "num_experts"))
    active = (getattr(config, "num_experts_per_tok", None) or 1) / next(filter(None, counts), 1)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    multiplied = rows * width + sum(
        weight.numel() * (active if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if weight is not embedding and weight is not head
    )
    heads = getattr(config, "num_attention_heads", None) or 1
    return TransformersArchitecture(
        num_layers=getattr(config, "num_hidden_layers", 1),
        hidden_size=width,
        ffn_hidden_size=4 * width,
        num_attention_heads=heads,
        num_query_groups=heads,
        kv_channels=getattr(config, "head_dim", None) or width // heads,
        vocab_size=min(rows, len(embedding)),
        max_positions=getattr(config, "max_position_embeddings", None) or _NO_LIMIT,
        parameters=model.num_parameters(),
        multiplied=int(multiplied),
        builds_scores=model.config._attn_implementation == "eager",
    )
