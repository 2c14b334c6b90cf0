"""Opening a model for `transformers` to run: a Hugging Face folder, or a checkpoint of a student that it ran."""

import functools
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_kd.architecture import tensor_shapes
from nemo_kd.architecture.description import over_limit, too_many_experts
from nemo_kd.architecture.families import FAMILIES
from nemo_kd.architecture.families.family import NEUTRAL
from nemo_kd.architecture.settings import Settings
from nemo_kd.backends.anatomy import is_in_a_tower
from nemo_kd.backends.transformers.architecture import (
    TransformersArchitecture,
    blaming,
    described,
    setting,
    stored_state,
)
from nemo_kd.backends.transformers.resizing import EXPERT_COUNTS
from nemo_kd.checkpoints.formats.hf import PROCESSORS, generation_settings
from nemo_kd.checkpoints.formats.hf_weights import read_files
from nemo_kd.checkpoints.model import Identity, Model
from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Stored, damaged, read_json
from nemo_kd.errors import UserError, listed, refuse
from nemo_kd.files.cache import HASHES
from nemo_kd.files.hashing import Stretch, digest

log = logging.getLogger(__name__)

NOTES, VERSION = "nemo_kd.json", 1
MULTI_TOKEN = "multi-token prediction head"
_NOT_FOLLOWED = ("is_causal", "is_encoder_decoder", "configuration_files", "transformers_weights")
_ABOUT_THE_FILES = ("_name_or_path", "transformers_version")
_IN_A_CHECKPOINT = re.compile(r"(?:module\.)*transformers\.(.+)")


def check_config(config: Settings) -> None:
    """Refuse, before any weights are downloaded, a model that `transformers` has no class of its own for."""
    import transformers
    from transformers.models.auto import modeling_auto as classes

    config.require("model_type")
    kind, is_whole = str(config.get("model_type")), "ForConditionalGeneration" in str(config.get("architectures"))
    if kind not in classes.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (
        is_whole and kind in classes.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    ):
        raise config.error(
            "model_type",
            f"transformers {transformers.__version__} has no causal language model of that type, and a model's own "
            "code is never run. Choose another model, or a release of transformers that has it.",
        )
    config.allow_only({key: NEUTRAL[key] for key in _NOT_FOLLOWED})
    names = [str(name) for name in config.sequence("architectures")]
    if any(name.endswith(("Classification", "QuestionAnswering", "MaskedLM")) for name in names):
        raise config.error("architectures", "That is no causal language model, which distillation needs.")
    for settings in (config, config.section("text_config")):
        for key, value in settings.values.items():
            if reason := over_limit(key, value):
                raise settings.error(key, reason)
        experts = max([0, *(count for key in EXPERT_COUNTS if type(count := settings.values.get(key)) is int)])
        if reason := too_many_experts(settings.integer("num_hidden_layers", 0) * experts):
            raise UserError(f"{settings.where}: {reason}")


def read_model(folder: Path, tokenizer_dir: Path | None, cache_dir: Path) -> Model:
    """Its tensors have the names of the loaded model, which may not be those in its files."""
    context = context_of(folder)
    check_config(settings := read_json(context / "config.json"))
    if (folder / "modelopt_state.pth").exists():
        raise UserError(f"{folder} has ModelOpt's quantizers, which transformers would leave out. Use its checkpoint.")
    stored = _stored(folder)
    with blaming(folder):
        arch = described(dict(settings.values), settings.where)
        _check_tied(folder, model := arch.skeleton, stored)
        _check_scaled(folder, model)
    if "auto_map" in settings:
        log.warning(f"{folder} has code of its own, which is never run. transformers' {type(model).__name__} runs it.")
    floats = [tensor for tensor in stored.values() if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1]
    dtype = max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype if floats else torch.bfloat16
    ids = {key: settings.get(key, settings.section("text_config").get(key)) for key in ("bos_token_id", "eos_token_id")}
    processors = {name: dict(read_json(context / name).values) for name in PROCESSORS if (context / name).is_file()}
    return Model(
        architecture=arch,
        tensors=_LoadedOnce(arch, folder, dtype),
        dtype=dtype,
        format="hf" if context == folder else "nemo",
        path=folder,
        tokenizer_dir=tokenizer_dir,
        generation_config=generation_settings(context),
        identity=identity_of(folder, cache_dir),
        full_precision=_kept_in_fp32(model),
        skipped=(MULTI_TOKEN,) * any(re.search(r"(^|\.)mtp\.", name) for name in stored),
        hf_settings=ids | {"model_type": arch.model_type, "processors": processors},
    )


def context_of(folder: Path) -> Path:
    """Where its `config.json` is."""
    if (folder / "config.json").is_file():
        return folder
    if (notes := read_json(folder / "context" / NOTES)).get("version") != VERSION:
        raise notes.error("version", f"This release reads version {VERSION}. Upgrade nemo-kd.")
    return folder / "context"


def may_stand_in(arch: Any) -> bool:
    """A native family refuses a model whose own code may compute something else. That holds for `transformers` too."""
    return not ("auto_map" in json.loads(arch.config_json) and arch.model_type in FAMILIES)


def identity_of(folder: Path, cache_dir: Path) -> Identity:
    """Reads the files' headers, and so refuses one that is cut off or holds anything but tensors."""
    settings, tensors = read_json(context_of(folder) / "config.json").values, _stored(folder)
    spans = (span for name in sorted(tensors) for span in tensors[name].spans)
    return Identity(
        digest(sorted((key, value) for key, value in settings.items() if key not in _ABOUT_THE_FILES), sorted(tensors)),
        tuple(dict.fromkeys(Stretch(span.path, span.start, span.size) for span in spans)),
        cache_dir / HASHES,
    )


def checkpoint_tensors(checkpoint: Path) -> dict[str, Stored]:
    """The student's, with those of its adapters."""
    chunked, _ = read_chunked(files := CheckpointFiles.of(checkpoint / "weights"))
    own = {match[1]: tensor for key, tensor in chunked.items() if (match := _IN_A_CHECKPOINT.fullmatch(key))}
    if broken := [name for name, tensor in own.items() if not tensor.is_whole()]:
        raise damaged(files.where, f"a shard of {broken[0]} is missing")
    return {name: tensor.unstack(0)[()] for name, tensor in own.items()}


def load_module(
    arch: TransformersArchitecture, weights: Path | Mapping[str, Tensor], dtype: torch.dtype, *, text_only: bool = False
) -> Any:
    """On the host, from a folder or from tensors. For `text_only`, a vision tower may be missing."""
    import transformers

    where = weights if isinstance(weights, Path) else "the student"
    if isinstance(weights, Path) and context_of(weights) != weights:
        weights = {name: tensor.load() for name, tensor in _stored(weights).items()}
    values = json.loads(arch.config_json)
    values = values if isinstance(weights, Path) else without_quantization(values)
    with blaming(where):
        kind, config = arch.class_and_config(values)
        model, found = kind.from_pretrained(
            weights if isinstance(weights, Path) else None,
            state_dict=None if isinstance(weights, Path) else dict(weights),
            config=config,
            attn_implementation=config._attn_implementation,
            dtype=dtype,
            trust_remote_code=False,
            # The model's own may have penalties, or ban tokens. And where transformers 4.57 reads that, it also imports
            # the folder's custom_generate/generate.py, whatever `trust_remote_code` says.
            generation_config=transformers.GenerationConfig(),
            output_loading_info=True,
        )
    # transformers has given these random values.
    if lacking := sorted(key for key in found["missing_keys"] if not (text_only and is_in_a_tower(key))):
        raise UserError(f"{where} lacks {listed(lacking)}. Check that it is whole, and that config.json describes it.")
    # A whole part of another name, such as a vision tower, has no effect on the text's logits.
    if extra := sorted(key for key in found["unexpected_keys"] if hasattr(model, key.partition(".")[0])):
        raise UserError(f"{where} holds {listed(extra)}, which config.json has no place for. Check that file.")
    return model.requires_grad_(False).eval()


def quantization_problems(arch: TransformersArchitecture) -> Iterator[str]:
    """Only MXFP4 is expanded as it loads. On a GPU, others keep their scales apart, where we would lose them."""
    method = (json.loads(arch.config_json).get("quantization_config") or {}).get("quant_method")
    if method not in (None, "mxfp4"):
        yield f"A {arch.model_type} with {method} weights can only teach. For anything else, use unquantized ones."


def without_quantization(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "quantization_config"}


class _LoadedOnce(Mapping[str, Tensor]):
    """Only `transformers` knows how the files' tensors make the model's, so the first look-up has it load them all."""

    def __init__(self, arch: TransformersArchitecture, folder: Path, dtype: torch.dtype) -> None:
        self._arguments, self._names = (arch, folder, dtype), list(tensor_shapes(arch))

    @functools.cached_property
    def _state(self) -> dict[str, Tensor]:
        refuse(quantization_problems(self._arguments[0]))
        return stored_state(load_module(*self._arguments))

    def __getitem__(self, name: str) -> Tensor:
        return self._state[name].detach().clone()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


def _stored(folder: Path) -> dict[str, Stored]:
    if context_of(folder) == folder:
        return read_files(folder)[0]
    return {name: tensor for name, tensor in checkpoint_tensors(folder).items() if ".lora." not in name}


def _kept_in_fp32(model: Any) -> frozenset[str]:
    strict, weights = getattr(model, "_keep_in_fp32_modules_strict", None) or (), dict(model.named_parameters())
    return frozenset(name for name in stored_state(model) if name not in weights or any(s in name for s in strict))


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
    scaling = setting(model.config.get_text_config(), "rope_scaling") or {}
    built = {str(layer.rope_type) for layer in model.modules() if hasattr(layer, "rope_type")}
    if built == {"default"} and (kind := scaling.get("rope_type", scaling.get("type", "default"))) != "default":
        raise UserError(
            f"{folder}/config.json has a {kind} scaling in rope_parameters or rope_scaling, which transformers' "
            f"{type(model).__name__} leaves out. Remove it if the model was trained without it."
        )
