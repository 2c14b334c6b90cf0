"""Where each tensor lies in a distributed checkpoint, which NeMo 1, NeMo 2 and Megatron-LM all write."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import Shape, sections, split_axis
from nemo_kd.checkpoints.assemble import Shards
from nemo_kd.checkpoints.model import Model
from nemo_kd.checkpoints.names import is_weight, to_local, to_transformer_engine, without_wrappers
from nemo_kd.checkpoints.quantizers import IS_QUANTIZER, QUANTIZER_STATE
from nemo_kd.checkpoints.storage.chunked import PlacedTensor, read_chunked, write_torch_dist
from nemo_kd.checkpoints.storage.stored import CheckpointFiles, Stored, damaged
from nemo_kd.checkpoints.writing import stream

NEMO_PREFIX = "module."

_MAMBA_PARTS = ("z", "x", "B", "C", "dt")  # Megatron stores each part of a fused Mamba tensor under its own key
# Transformer Engine's modules each look for an `_extra_state`: the linear layers, and the norms that stand alone.
_HAS_EXTRA_STATE = re.compile(r".*\.(linear_(qkv|proj|fc1|fc2)|in_proj|out_proj|(final|q|k)_(layer)?norm)\.weight$")
FILES: tuple[str, ...] = (".metadata", "metadata.json", "common.pt", "__*_*.distcp")
FILES += tuple(f"modelopt_state/{name}" for name in FILES)
_MOST_RANKS = 8  # of tensor parallelism, that read no more than their own share


def read_distributed(
    files: CheckpointFiles, is_wanted: Callable[[str], bool] = is_weight
) -> tuple[dict[str, list[Shards]], tuple[str, ...]]:
    """The model's tensors, and in words what else is there."""
    chunked, objects = read_chunked(files)
    tensors: dict[str, list[Shards]] = {}
    parts: dict[str, dict[str, Stored]] = {}
    for key, tensor in chunked.items():
        if not is_wanted(name := without_wrappers(key)):
            continue
        if not tensor.is_whole():
            raise damaged(files.where, f"a shard of {key} is missing")
        name, layers = re.subn(r"\.layers\.(?!\d)", ".layers.{}.", name.replace("{", "{{").replace("}", "}}"))
        name, experts = re.subn(r"\.experts\.experts\.", ".experts.local_experts.{}.", name)
        for index, stored in tensor.unstack(min(layers + experts, len(tensor.shape))).items():
            local = to_local(name.format(*index, "", ""))
            fused, _, part = local.rpartition(".")
            if part in _MAMBA_PARTS and fused.endswith(("weight", "bias")):
                parts.setdefault(fused, {})[part] = stored
            else:
                tensors.setdefault(local, []).append([stored])
    for name, found in parts.items():
        tensors[name] = [[Stored.concatenated([found[part] for part in _MAMBA_PARTS if part in found])]]
    has_optimizer = any(key.startswith("optimizer.") for key in [*chunked, *objects])
    return tensors, ("optimizer state",) * has_optimizer + (QUANTIZER_STATE,) * any(map(IS_QUANTIZER.search, chunked))


def write_distributed(model: Model, folder: Path, *, for_any_spec: bool) -> None:
    """Transformer Engine's spec and the local one look for a router's norm under different keys.

    `for_any_spec` lists it under both. Without it, the keys are exactly those of the local spec.
    """
    arch = model.architecture

    def pieces() -> Iterator[PlacedTensor]:
        for name, tensor in stream(model):
            key, index, stack = _place(arch, name)
            axis, fused = split_axis(name), len(sections(arch, name)) or 1
            if parts := _stored_parts(arch, name):
                for part, rows in zip(parts, tensor.split(list(parts.values())), strict=True):
                    yield PlacedTensor([f"{key}.{part}"], index, stack, rows, axis, _MOST_RANKS)
            elif for_any_spec and arch.num_moe_experts and ".pre_mlp_layernorm." in name:
                yield PlacedTensor([key, _unfused(key)], index, stack, tensor)
            else:
                yield PlacedTensor([key], index, stack, tensor, axis, _MOST_RANKS * fused)
            del tensor  # before the next is read

    extra_states = []
    for name in model.shapes:
        before_router = arch.num_moe_experts and name.endswith(".pre_mlp_layernorm.weight")
        if before_router or _HAS_EXTRA_STATE.match(name):
            key, index, stack = _place(arch, name.removesuffix("weight") + "_extra_state")
            key = _unfused(key)
            extra_states.append(f"{key}/shard_{'.'.join(map(str, index)) or 0}_{'.'.join(map(str, stack)) or 1}")
    common = {"epoch": 0, "global_step": 0, "pytorch-lightning_version": "2.4.0", "state_dict": {}}
    write_torch_dist(folder, pieces(), extra_states, common)


def _unfused(key: str) -> str:
    return key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")


def has_local_spec_keys(model: Model, files: CheckpointFiles) -> bool:
    """Whether the weights here are the model's and no others, under the keys that NeMo gives them."""
    arch = model.architecture
    wanted = {
        _place(arch, name)[0] + suffix
        for name in model.shapes
        for suffix in [f".{part}" for part in _stored_parts(arch, name)] or [""]
    }
    return wanted == {key for key in read_chunked(files)[0] if is_weight(key) or "_teacher_model." in key}


def _stored_parts(arch: Architecture, name: str) -> dict[str, int]:
    return sections(arch, name) if ".mixer." in name else {}


def _place(arch: Architecture, name: str) -> tuple[str, Shape, Shape]:
    """A tensor's key, its index in the stack that the key names, and that stack's extent."""
    key = NEMO_PREFIX + to_transformer_engine(name, has_experts=False)
    if arch.hybrid_override_pattern:  # its layers differ, and so are not stacked
        return key, (), ()
    index = tuple(int(number) for number in re.findall(r"\.(\d+)\.", name))
    key = re.sub(r"\.\d+\.", ".", key).replace("local_experts", "experts")
    return key, index, (arch.num_layers, arch.num_moe_experts or 1)[: len(index)]
