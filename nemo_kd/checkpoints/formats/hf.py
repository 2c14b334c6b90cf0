"""Hugging Face folders, with safetensors or `.bin` weights."""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from nemo_kd.architecture import tensor_shapes
from nemo_kd.architecture.families import FAMILIES, Family, nearest_family
from nemo_kd.architecture.families.family import NEUTRAL, read_architecture
from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import OUTPUT
from nemo_kd.checkpoints.assemble import Found, Shards, name_problems
from nemo_kd.checkpoints.formats.hf_weights import (
    FP8,
    VISION,
    Fp8Block,
    Fusion,
    block_of,
    read_weights,
    text_settings,
    weights_file,
)
from nemo_kd.checkpoints.heads import LINEAR_HEAD
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.quantizers import QUANTIZER_STATE
from nemo_kd.checkpoints.storage.safetensors_file import stream_safetensors
from nemo_kd.checkpoints.storage.stored import Stored, read_json, write_json
from nemo_kd.checkpoints.writing import stream
from nemo_kd.data.tokenizer import FILES as TOKENIZER_FILES
from nemo_kd.data.tokenizer import (
    SETTINGS,
    USUAL_TOKENS,
    as_generic,
    copy_tokenizer,
    has_tokenizer,
    is_taken_as_it_is,
    load_tokenizer,
    write_settings,
)
from nemo_kd.errors import NAMED_AT_MOST, UserError, refuse
from nemo_kd.files import hub
from nemo_kd.files.text import read_object

logger = logging.getLogger(__name__)

PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
FILES = (
    *PROCESSORS,
    *("config.json", "generation_config.json", "modelopt_state.pth", *TOKENIZER_FILES),
    *(f"model{part}.safetensors{index}" for part in ("", "-*-of-*") for index in ("", ".index.json")),
    *(f"pytorch_model{part}.bin{index}" for part in ("", "-*-of-*") for index in ("", ".index.json")),
)
LOOKS_LIKE = "config.json"
_ADAPTER = "adapter_config.json"
_CLASSIFIER = "ForSequenceClassification"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_KEPT_SETTINGS = ("model_type", *_TOKEN_IDS, "id2label", "label2id", "problem_type", "chunk_size")


class NotNativeError(UserError):
    """No native family computes the model that a config describes. `transformers` may."""


def download(name: str, check: Callable[[Settings], object] | None = None) -> Path:
    """Fetch one kind of weights, and only once the config has shown that we can use them."""
    folder = hub.download(name, ["config.json", "generation_config.json", _ADAPTER, *TOKENIZER_FILES], "model")
    refuse_adapter(folder)
    (check or _describe)(read_json(folder / "config.json"))
    name = hub.at_revision_of(name, folder)
    if check:  # which transformers makes, whose export of a vision-language model is whole
        hub.download(name, list(PROCESSORS), "model")
    for patterns in (["model.safetensors*", "model-*.safetensors"], ["pytorch_model*.bin*"]):
        if weights_file(folder := hub.download(name, patterns, "model")):
            break
    return folder


def refuse_adapter(folder: Path) -> None:
    """`transformers` applies an adapter that lies beside weights, which some programs have merged it into already."""
    if not (folder / _ADAPTER).exists():
        return
    merge = (
        "peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(BASE), ADAPTER)"
        ".merge_and_unload().save_pretrained(NEW), and save the tokenizer in NEW too."
    )
    if not locate(folder):
        raise UserError(f"{folder} has {_ADAPTER} and no model. Merge the adapter into its base model with {merge}")
    source = hub.source_of(folder)
    copy = f"Fetch a copy with `hf download {source[0]} --revision {source[1]} --local-dir BASE`. " if source else ""
    raise UserError(
        f"{folder} has {_ADAPTER} beside a model, and nothing shows whether the weights include that adapter. {copy}"
        "Move the adapter_* files to a folder of their own, ADAPTER. That is all if the weights include the adapter, "
        f"or if you want them without it. Otherwise merge the two with {merge}"
    )


def locate(path: Path) -> Path | None:
    return path if (path / "config.json").is_file() else None


def read(folder: Path, cache_dir: Path) -> Found:
    config, family, is_tower, block = _describe(read_json(folder / "config.json"))
    with _as_not_native():
        arch = read_architecture(family, config)
    stored, files = read_weights(folder, family, arch, is_tower=is_tower, block=block)
    shapes = tensor_shapes(arch)
    if "lm_head.weight" in stored:  # if it is tied, it is checked as a copy
        shapes[OUTPUT] = (arch.vocab_size, arch.hidden_size)
    if _CLASSIFIER in str(config.get("architectures")):
        shapes[LINEAR_HEAD] = (stored["score.weight"].shape[0] if "score.weight" in stored else 1, arch.hidden_size)
        if "lm_head.weight" not in stored:
            shapes.pop(OUTPUT, None)
    fusions = {name: Fusion.of(family, arch, name, shape) for name, shape in shapes.items()}
    expected = {name: shape for fusion in fusions.values() for name, shape in fusion.shapes.items()}
    refuse(name_problems(folder, expected, stored))
    misfits = (
        f"{folder}: {name} has the shape {list(stored[name].shape)}, and config.json makes it {list(shape)}."
        for name, shape in expected.items()
        if stored[name].shape != shape
    )
    refuse(itertools.islice(misfits, NAMED_AT_MOST))

    tensors: dict[str, list[Shards]] = {}
    for name, fusion in fusions.items():
        sources = [stored[source] for source in fusion.shapes]
        tensors[name] = [[Stored.made_of(sources, shapes[name], partial(fusion.join, shapes[name], sources))]]
    return Found(
        format="hf",
        path=folder,
        tensors=tensors,
        settings=asdict(arch),
        files=files,
        tokenizer=folder if has_tokenizer(folder) else None,
        skipped=(QUANTIZER_STATE,) * (folder / "modelopt_state.pth").is_file()
        + (VISION,) * is_tower
        + (FP8,) * bool(block),
        generation_config=generation_settings(folder),
        hf_settings={key: config.values[key] for key in _KEPT_SETTINGS if key in config.values},
    )


def generation_settings(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return dict(read_json(file).values) if file.is_file() else {}


def _describe(whole: Settings) -> tuple[Settings, Family, bool, Fp8Block | None]:
    """The language model's own settings and its family, whether it is a part of more, and its blocks of FP8."""
    whole.require("model_type")
    with _as_not_native():
        config = (tower := text_settings(whole)) or whole
        if block := block_of(config):
            config = Settings({**config.values, "quantization_config": None}, config.where)
        family = config.choice("model_type", FAMILIES)
        config.allow_only(NEUTRAL)
    return config, family, tower is not None, block


@contextlib.contextmanager
def _as_not_native() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise NotNativeError(*error.problems) from error


def write_hf(model: Model, folder: Path, *, shard_bytes: int = 5 * 10**9) -> None:
    """Fill a folder for `transformers`."""
    arch, shapes = model.architecture, model.shapes
    family = _family_for(model)
    if model.kind == "reward":
        shapes.pop("rm_head.bias", None)  # it is zero
        if shapes.pop(OUTPUT, None):
            logger.info(f"The output layer is left out: a {family.class_prefix}{_CLASSIFIER} has none.")
    fusions = {name: Fusion.of(family, arch, name, shape) for name, shape in shapes.items()}
    sizes = {name: math.prod(shape) * model.dtype_of(name).itemsize for name, shape in shapes.items()}
    shards = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=shard_bytes
    ).filename_to_tensors
    tensors = stream(model, itertools.chain(*shards.values()))

    def unfused(count: int) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in itertools.islice(tensors, count):
            yield from zip(fusions[name].shapes, fusions[name].split(tensor), strict=True)
            del tensor  # before the next is read

    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    for file, names in shards.items():
        parts = {part: (model.dtype_of(name), shape) for name in names for part, shape in fusions[name].shapes.items()}
        stream_safetensors(folder / file, parts, unfused(len(names)))
        index |= dict.fromkeys(parts, file)
    next(tensors, None)  # completes the progress bar
    if len(shards) > 1:
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        write_json(folder / "model.safetensors.index.json", content)
    write_json(folder / "config.json", hf_config(model))
    write_for_generating(model, folder)


def write_for_generating(model: Model, folder: Path) -> None:
    """Its tokenizer, its chat template and its stop tokens."""
    if model.generation_config:
        write_json(folder / "generation_config.json", _with_valid_ids(model.generation_config, model))
    if model.tokenizer_dir:
        kind = _family_for(model).model_type if model.architecture.is_native else model.hf_settings["model_type"]
        _export_tokenizer(model.tokenizer_dir, folder, kind)


def for_hf_modules(model: Model, module: str, values: torch.Tensor, *, by_row: bool) -> dict[str, torch.Tensor]:
    """Something known of one of Megatron's linear layers, for each of Hugging Face's that it fuses."""
    fusion = Fusion.of(_family_for(model), model.architecture, f"{module}.weight", model.shapes[f"{module}.weight"])
    parts = fusion.split(values) if by_row else [values] * len(fusion.shapes)
    return {name.removesuffix(".weight"): part for name, part in zip(fusion.shapes, parts, strict=True)}


def _family_for(model: Model) -> Family:
    arch = model.architecture
    if model.kind == "bert":
        raise UserError("Megatron's BERT converts only between Megatron layouts. Use --to megatron.")
    family = nearest_family(arch, model.hf_settings.get("model_type"))
    if lost := family.differences(arch):
        settings = ", ".join(f"{name}={getattr(arch, name)}" for name in lost)
        raise UserError(
            f"No Hugging Face class holds this architecture: the nearest, {family.class_prefix}, can't have "
            f"{settings}. Convert it to nemo or megatron instead."
        )
    if model.kind == "reward":
        has_bias = "rm_head.bias" in model.head and bool(model.tensors["rm_head.bias"].any())
        if LINEAR_HEAD not in model.head or has_bias or not family.has_classifier:
            raise UserError(
                f"Hugging Face's {family.class_prefix} can't hold this reward head ({', '.join(model.head)}): a "
                f"...{_CLASSIFIER} has one linear layer without a bias. Convert it to nemo or megatron, "
                "or give --drop-head to keep only the language model."
            )
    return family


def hf_config(model: Model) -> dict[str, object]:
    family, dtype = _family_for(model), str(model.dtype).removeprefix("torch.")
    # Without these a family's default ids would apply, which belong to another tokenizer.
    config = {key: model.generation_config.get(key) for key in _TOKEN_IDS} | model.hf_settings
    suffix = family.language_model_suffix
    if model.kind == "reward":
        suffix = _CLASSIFIER
        config.setdefault("id2label", {str(n): f"LABEL_{n}" for n in range(model.head[LINEAR_HEAD][0])})
    own = {"architectures": [family.class_prefix + suffix], "model_type": family.model_type}
    # Under an earlier version, or none, transformers may take a large tokenizer for Mistral's faulty one, and warn.
    own["transformers_version"] = "5.0.0"
    config |= own | {"dtype": dtype, "torch_dtype": dtype} | family.write_config(model.architecture)
    return _with_valid_ids(config, model)


def _with_valid_ids(settings: dict[str, Any], model: Model) -> dict[str, Any]:
    """Old configs say "none" with an id such as -1, of which transformers warns. A classifier needs its padding id."""
    rows = range(model.architecture.vocab_size)
    invalid = [key for key in _TOKEN_IDS if isinstance(settings.get(key), int) and settings[key] not in rows]
    return settings | dict.fromkeys(invalid) if model.kind == "lm" else settings


def _export_tokenizer(source: Path, folder: Path, model_type: str) -> None:
    """It has to give the ids of training in transformers 4 and 5."""
    copy_tokenizer(source, folder)
    settings, definition = read_object(folder / SETTINGS) or {}, read_object(folder / "tokenizer.json")
    # Whether transformers mends Mistral's regex depends on the source's config. The export gets the result.
    if settings.pop("fix_mistral_regex", False) or not definition or not is_taken_as_it_is(settings, definition):
        try:
            settings, definition = _as_loaded(source, folder, settings)
        except UserError as error:  # such as for one with code of its own; the weights are of use all the same
            logger.warning(f"The tokenizer of {source} is copied unchecked. {error}")
            return
    if model_type == "qwen2":  # transformers 5 uses Qwen's class all the same, which has defaults for these
        settings = dict.fromkeys(USUAL_TOKENS) | settings
    write_settings(folder, as_generic(settings, definition))
    if model_type == "qwen2" and not _splits_as_qwen(definition):
        logger.warning(
            "In transformers 5, AutoTokenizer gives every Qwen2 model Qwen's rules for splitting text, and this "
            "tokenizer has others. There, open it with PreTrainedTokenizerFast.from_pretrained."
        )


def _as_loaded(source: Path, folder: Path, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the `tokenizer.json`, which is rewritten if need be, with all that its class adds on loading."""
    from tokenizers import Tokenizer

    tokenizer, file = load_tokenizer(source), folder / "tokenizer.json"
    backend = tokenizer.backend_tokenizer
    definition = backend.to_str()
    if not file.is_file() or Tokenizer.from_file(str(file)).to_str() != definition:
        file.write_text(backend.to_str(pretty=True), encoding="utf-8")
    return settings | {"padding_side": tokenizer.padding_side} | tokenizer.special_tokens_map, json.loads(definition)


def _splits_as_qwen(definition: dict[str, Any]) -> bool:
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    has_regex = json.dumps(PRETOKENIZE_REGEX) in json.dumps(definition.get("pre_tokenizer"))
    return has_regex and '"NFC"' in json.dumps(definition.get("normalizer"))
