"""A model with random weights. Each tensor follows from the seed and its name, so no layout enters."""

import math
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.description import BY_LAYER, over_limit
from nemo_kd.architecture.dialects import nemo1
from nemo_kd.architecture.settings import ArchFields, build
from nemo_kd.architecture.tensors import Shape
from nemo_kd.checkpoints.formats.nemo1 import open_model_config
from nemo_kd.checkpoints.model import Identity, Model
from nemo_kd.checkpoints.storage.stored import LazyTensors
from nemo_kd.config.models import StudentConfig
from nemo_kd.data.tokenizer import count_tokens, tokenizer_folder
from nemo_kd.errors import UserError, did_you_mean, refuse
from nemo_kd.files.hashing import digest
from nemo_kd.files.paths import user_path
from nemo_kd.portable.startup import import_megatron

_RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Architecture)} | dict.fromkeys(_RATIOS, float)


def random_model(
    config: StudentConfig,
    teacher: Model | None,
    tokenizer_dir: Path | None,
    seed: int,
    cache_dir: Path | None = None,
    own_vocabulary: bool = False,
) -> Model:
    """With `own_vocabulary`, it takes nothing from the teacher that counts or names tokens."""
    tokenizer_dir = tokenizer_folder(config.tokenizer, cache_dir) if config.tokenizer else tokenizer_dir
    inherited = dict(vars(teacher.architecture)) if teacher else {"max_positions": 4096}
    like = None if own_vocabulary else teacher
    if tokenizer_dir and not like:
        inherited["vocab_size"] = count_tokens(tokenizer_dir)
    arch = _architecture(_stated(config), inherited)
    draws = {name: partial(_draw, arch, name, shape, seed) for name, shape in tensor_shapes(arch).items()}
    return Model(
        architecture=arch,
        tensors=LazyTensors(draws),
        tokenizer_dir=tokenizer_dir,
        generation_config=like.generation_config if like else {},
        identity=Identity(digest("random", asdict(arch), seed)),
    )


def _stated(config: StudentConfig) -> ArchFields:
    stated, problems = {}, []
    if config.architecture_file:
        with open_model_config(user_path(config.architecture_file)) as file:
            stated = nemo1.read_config(file) | {name: file.number(name) for name in _RATIOS if file.number(name)}
    for name, value in config.architecture.items():
        try:
            stated[name] = TypeAdapter(_TYPES[name]).validate_python(value)
        except KeyError:
            problems.append(f"student.architecture.{name} is not a key.{did_you_mean(name, _TYPES)}")
        except ValidationError as error:
            problems.append(f"student.architecture.{name}={value} is not valid: {error.errors()[0]['msg']}.")
    problems += (
        f"student.architecture.{name} is {value}. {advice}"
        for name, value in stated.items()
        if (advice := over_limit(name, value))
    )
    refuse(problems)
    return stated


def _architecture(stated: ArchFields, inherited: ArchFields) -> Architecture:
    for name in ("hybrid_override_pattern", "num_moe_experts", "mamba_num_heads"):  # dense, unless it says otherwise
        inherited.pop(name, None)
    if "num_attention_heads" in stated:
        inherited.pop("num_query_groups", None)
    if {"num_attention_heads", "hidden_size"} & set(stated):
        inherited.pop("kv_channels", None)
    if stated.get("hybrid_override_pattern"):
        inherited["num_layers"] = len(stated["hybrid_override_pattern"])
    depth = stated.get("num_layers", inherited.get("num_layers", 0))
    inherited |= {name: tuple(layer for layer in inherited.get(name, ()) if layer < depth) for name in BY_LAYER}
    settings = inherited | {name: value for name, value in stated.items() if name not in _RATIOS}
    refuse(
        f"student.architecture.{name} is not set." for name in (*nemo1.REQUIRED, "vocab_size") if name not in settings
    )
    if set(_RATIOS) & set(stated) and not settings.get("hybrid_override_pattern"):
        allocate_layers = import_megatron("megatron.core.ssm.mamba_hybrid_layer_allocation").allocate_layers
        ratios = [stated.get(name, 0.0) for name in _RATIOS]
        if min(ratios) < 0 or sum(ratios) > 1:
            raise UserError(f"{' and '.join(_RATIOS)} are shares of the layers, and can add up to at most 1.")
        settings["hybrid_override_pattern"] = "".join(allocate_layers(settings["num_layers"], *ratios))
    return build(settings, "student.architecture")


def _draw(arch: Architecture, name: str, shape: Shape, seed: int) -> torch.Tensor:
    """From the distributions that Megatron uses."""
    generator = _generator(seed, name)
    tensor = torch.zeros(shape)
    if name.endswith("A_log"):
        return tensor.uniform_(1, 16, generator=generator).log()
    if name.endswith("dt_bias"):  # before the softplus
        return tensor.uniform_(math.log(1e-3), math.log(0.1), generator=generator).exp().expm1().log()
    if name.endswith("conv1d.weight"):
        return tensor.uniform_(-0.5, 0.5, generator=generator)
    if len(shape) == 1:
        starts_at_zero = name.endswith("bias") or (arch.layernorm_zero_centered_gamma and ".mixer." not in name)
        return tensor if starts_at_zero else tensor + 1
    joins_the_stream = name.endswith(("linear_proj.weight", "linear_fc2.weight", "out_proj.weight"))
    return tensor.normal_(std=0.02 / math.sqrt(2 * arch.num_layers if joins_the_stream else 1), generator=generator)


def first_matrix(rank: int, inputs: int, seed: int, layer: int, target: str) -> torch.Tensor:
    """Of a LoRA adapter, drawn as NeMo draws it. The second matrix starts at zero."""
    return torch.nn.init.xavier_normal_(torch.empty(rank, inputs), generator=_generator(seed, layer, target))


def _generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(int(digest(*key)[:15], 16))
