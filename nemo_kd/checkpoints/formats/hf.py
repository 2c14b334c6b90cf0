"""Hugging Face folders, with safetensors or `.bin` weights."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.families import FAMILIES, Family, nearest_family
from nemo_kd.architecture.families.accounting import NEUTRAL, read_architecture
from nemo_kd.architecture.settings import Settings
from nemo_kd.architecture.tensors import OUTPUT, Shape, sections
from nemo_kd.checkpoints.assemble import Found, Shards, name_problems
from nemo_kd.checkpoints.formats.hf_fp8 import FP8, Block, block_of
from nemo_kd.checkpoints.formats.hf_tokenizer import export_tokenizer
from nemo_kd.checkpoints.formats.hf_tower import VISION, text_settings
from nemo_kd.checkpoints.formats.hf_weights import read_weights, weights_file
from nemo_kd.checkpoints.heads import LINEAR_HEAD
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.quantizers import QUANTIZER_STATE
from nemo_kd.checkpoints.storage.safetensors_file import stream_safetensors
from nemo_kd.checkpoints.storage.stored import Stored, allocate
from nemo_kd.checkpoints.storage.text import read_json, write_json
from nemo_kd.checkpoints.writing import stream
from nemo_kd.data import tokenizer
from nemo_kd.errors import UserError, refuse
from nemo_kd.files import hub

logger = logging.getLogger(__name__)

FILES = (
    *("config.json", "generation_config.json", "modelopt_state.pth", *tokenizer.FILES),
    *(f"model{part}.safetensors{index}" for part in ("", "-*-of-*") for index in ("", ".index.json")),
    *(f"pytorch_model{part}.bin{index}" for part in ("", "-*-of-*") for index in ("", ".index.json")),
)
_ADAPTER = "adapter_config.json"
_CLASSIFIER = "ForSequenceClassification"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_KEPT_SETTINGS = ("model_type", *_TOKEN_IDS, "id2label", "label2id", "problem_type", "chunk_size")


@dataclass(frozen=True)
class _Fusion:
    """How one of Megatron's tensors is made from Hugging Face's: `groups` times, a share of each part's rows."""

    shapes: dict[str, Shape]
    rows: list[int]
    groups: int
    transposed: bool

    @classmethod
    def of(cls, family: Family, arch: Architecture, name: str, shape: Shape) -> "_Fusion":
        module, _, leaf = name.replace(".gate_weight", ".gate.weight").rpartition(".")
        patterns = (family.modules | {"rm_head": ("score",)})[re.sub(r"(?<=\.)\d+(?=\.)", "{}", module)]
        names = [f"{pattern.format(*re.findall(r'[.]([0-9]+)(?=[.])', module))}.{leaf}" for pattern in patterns]
        rows, groups = list(sections(arch, name).values()) if names[1:] else [shape[0]], 1
        if module.endswith("linear_qkv"):
            groups = arch.num_query_groups
            rows = [heads * arch.kv_channels for heads in (arch.num_attention_heads, groups, groups)]
        transposed = family.transposed and len(shape) == 2 and ".layers." in name
        parts = [(size, *shape[1:]) for size in rows] if names[1:] else [shape]
        shapes = {name: part[::-1] if transposed else part for name, part in zip(names, parts, strict=True)}
        return cls(shapes, rows, groups, transposed)

    def _views(self, fused: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return fused.unflatten(0, (self.groups, -1)).split([size // self.groups for size in self.rows], dim=1)

    def join(self, shape: Shape, sources: list[Stored]) -> torch.Tensor:
        parts = (source.load().T if self.transposed else source.load() for source in sources)
        if len(self.rows) == 1:
            return next(parts).contiguous()
        fused = allocate(shape, sources[0].dtype)
        for view, part in zip(self._views(fused), parts if sources[1:] else next(parts).split(self.rows), strict=True):
            view.copy_(part.unflatten(0, (self.groups, -1)))
        return fused

    def split(self, fused: torch.Tensor) -> list[torch.Tensor]:
        parts = [view.flatten(0, 1) for view in self._views(fused)]
        if len(parts) > len(self.shapes):
            parts = [torch.cat(parts)]
        return [part.T if self.transposed else part for part in parts]


class NotNativeError(UserError):
    """No native family computes the model that a config describes. `transformers` may."""


def download(name: str, check: Callable[[Settings], object] | None = None) -> Path:
    """Fetch one kind of weights, and only once the config has shown that we can use them."""
    folder = hub.download(name, ["config.json", "generation_config.json", _ADAPTER, *tokenizer.FILES], "model")
    refuse_adapter(folder)
    (check or _describe)(read_json(folder / "config.json"))
    name = hub.at_revision_of(name, folder)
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
    fusions = {name: _Fusion.of(family, arch, name, shape) for name, shape in shapes.items()}
    expected = {name: shape for fusion in fusions.values() for name, shape in fusion.shapes.items()}
    refuse(name_problems(folder, expected, stored))
    misfits = (
        f"{folder}: {name} has the shape {list(stored[name].shape)}, and config.json makes it {list(shape)}."
        for name, shape in expected.items()
        if stored[name].shape != shape
    )
    refuse(itertools.islice(misfits, 8))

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
        tokenizer=folder if tokenizer.has_tokenizer(folder) else None,
        skipped=(QUANTIZER_STATE,) * (folder / "modelopt_state.pth").is_file()
        + (VISION,) * is_tower
        + (FP8,) * bool(block),
        generation_config=generation_settings(folder),
        hf_settings={key: config.values[key] for key in _KEPT_SETTINGS if key in config.values},
    )


def generation_settings(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return dict(read_json(file).values) if file.is_file() else {}


def _describe(whole: Settings) -> tuple[Settings, Family, bool, Block | None]:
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
    fusions = {name: _Fusion.of(family, arch, name, shape) for name, shape in shapes.items()}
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
        export_tokenizer(model.tokenizer_dir, folder, _family_for(model).model_type)


def for_hf_modules(model: Model, module: str, values: torch.Tensor, *, by_row: bool) -> dict[str, torch.Tensor]:
    """Something known of one of Megatron's linear layers, for each of Hugging Face's that it fuses."""
    fusion = _Fusion.of(_family_for(model), model.architecture, f"{module}.weight", model.shapes[f"{module}.weight"])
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
