"""Any causal model of `transformers`, in its own class and from its own files."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.backends import anatomy
from nemo_kd.backends.base import Backend, FrozenModel, ModelFiles, TrainedModel
from nemo_kd.backends.hollow import HollowModel
from nemo_kd.backends.transformers import costs, writing
from nemo_kd.backends.transformers.opening import (
    check_config,
    checkpoint_tensors,
    identity_of,
    quantization_problems,
    read_model,
)
from nemo_kd.backends.transformers.running import pair_taps
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.model import Identity
from nemo_kd.checkpoints.opening import find_hf_folder
from nemo_kd.checkpoints.storage.stored import Stored
from nemo_kd.config.layout import shard_count
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.errors import Problem, UserError, unused
from nemo_kd.files.cache import cached_folder, default_cache_dir
from nemo_kd.files.hashing import digest

if TYPE_CHECKING:
    from nemo_kd.modeling.payload import Slot

_NATIVE_ONLY = (
    *("student.quantize", "student.hidden_dropout", "student.attention_dropout"),
    *("parallel.overlap_grad_reduce", "parallel.overlap_param_gather", "parallel.bucket_size"),
)


class TransformersBackend(Backend):
    def open(self, name: str, tokenizer: str | None = None, cache_dir: Path | None = None) -> Model:
        cache_dir = cache_dir or default_cache_dir()
        try:
            return read_model(*find_hf_folder(name, tokenizer, cache_dir, check_config), cache_dir)
        except OSError as error:
            raise UserError(f"Can't read {error.filename or name}: {error.strerror or error}.") from error

    def identity(self, folder: Path, cache_dir: Path) -> Identity:
        return identity_of(folder, cache_dir)

    def layout_problems(self, role: str, arch: Architecture, config: RunConfig, leads: bool) -> Iterator[Problem]:
        reason = f"on a {role} that transformers runs, whose layers can't be split. Use trainer.devices instead."
        if role == "student" and config.teacher.path:
            reason += " With teacher.backend=transformers, those ranks share one copy of the teacher."
        axes = [axis for axis in ("tp", "pp", "cp") if leads and getattr(config.parallel, axis) > 1]
        return (unused(f"parallel.{axis}", reason) for axis in axes)

    def student_problems(self, arch: Any, config: RunConfig) -> Iterator[Problem]:
        kind = f"a {arch.model_type} student, which transformers runs"
        for key in _NATIVE_ONLY:
            section, name = key.split(".")
            if getattr(keys := getattr(config, section), name) != type(keys).model_fields[name].default:
                yield unused(key, f"on {kind}. Remove it, or choose a student of a native family.")
        if (most := arch.learned_positions) and config.data.seq_length > most:
            yield config.invalid("data.seq_length", f"must be at most the student's {most}.")
        yield from (Problem("student.path", "invalid", text) for text in quantization_problems(arch))
        layers, recompute = anatomy.layers_of(arch.skeleton), config.parallel.recompute
        if recompute != "none" and not (layers and (recompute == "full" or arch.ffn_hidden_size)):
            yield unused("parallel.recompute", f"on {kind}: no such layers were found in it. Remove it.")
        lora = config.student.lora
        found = {target for _, target, _ in costs.adapted_linears(arch.skeleton, arch, lora)}
        if lora.rank and (not found or (lacking := sorted({*(lora.targets or ())} - found))):
            key, what = ("targets", " or ".join(lacking)) if found else ("rank", "linear layer")
            yield config.invalid(f"student.lora.{key}", f"finds no {what} to adapt in {kind}. Experts take none.")
        if config.student.router_loss_weight and arch.num_moe_experts and not arch.balances_experts:
            yield unused("student.router_loss_weight", f"on {kind}: its routers take no such loss. Remove it.")

    def pair_layers(self, arch: Any) -> list[str]:
        return list(pair_taps(arch.skeleton))

    def held_parameters(self, arch: Architecture, parallel: ParallelConfig, stage: int) -> tuple[int, int]:
        return parameter_count(arch), 0

    def frozen_parameters(self, arch: Any, config: RunConfig, stage: int, world_size: int) -> int:
        return costs.frozen_parameters(arch, shard_count(config, world_size)) * (stage == config.parallel.pp - 1)

    def frozen_linears(self, arch: Any, config: RunConfig, stage: int, world_size: int) -> tuple[float, float]:
        layers = anatomy.layers_of(arch.skeleton) if stage == config.parallel.pp - 1 else []
        counts = [sum(each.numel() for each in anatomy.linear_weights(layer, arch.state_width)) for layer in layers]
        shards, largest = shard_count(config, world_size), max(counts, default=0)
        return sum(counts) / shards + 2 * largest * (shards > 1), largest  # two layers are gathered at a time

    def adapter_parameters(self, arch: Any, config: RunConfig, stage: int) -> float:
        return costs.adapter_parameters(arch, config.student.lora)

    def kept_values(self, arch: Any, config: RunConfig, layer: int, size: int, recompute: str) -> float:
        return costs.kept_values(arch, layer, config, size, recompute)

    def weights_for_ranks(self, model: Any, cache_dir: Path) -> Path:
        """Only from a Hugging Face folder does `transformers` read one tensor at a time."""
        if model.path and model.format == "hf":
            return model.path
        key = digest("transformers", model.identity.fingerprint, model.architecture.config_json)
        return cached_folder(cache_dir / "weights" / key, partial(writing.write_hf, model))

    def write_context(self, model: Model, folder: Path) -> None:
        writing.write_context(model, folder)

    def write_hf(self, model: Model, folder: Path) -> None:
        writing.write_hf(model, folder)

    def adapter_tensors(self, checkpoint: Path) -> dict[str, Stored]:
        return {name: tensor for name, tensor in checkpoint_tensors(checkpoint).items() if ".lora." in name}

    def frozen(self, files: ModelFiles, config: RunConfig, length: int, slot: "Slot") -> FrozenModel:
        from nemo_kd.backends.transformers.model import LastStageModel

        return LastStageModel(files, config, slot)

    def trained(self, files: ModelFiles, config: RunConfig) -> TrainedModel:
        from nemo_kd.backends.transformers.student import TransformersStudent

        return TransformersStudent(files, config)

    def hollow(self, arch: Any) -> HollowModel:
        from nemo_kd.backends.transformers.hollow import HollowTransformers

        return HollowTransformers(arch)
