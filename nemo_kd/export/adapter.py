"""A LoRA run's `adapter/`, in the format of `peft`, and the model that it applies to."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from nemo_kd.architecture.families import nearest_family
from nemo_kd.backends import anatomy, backend_of
from nemo_kd.backends.transformers.architecture import TransformersArchitecture
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.formats.hf import for_hf_modules
from nemo_kd.checkpoints.model import with_weights
from nemo_kd.checkpoints.storage.safetensors_file import write_safetensors
from nemo_kd.checkpoints.storage.stored import Stored, write_json
from nemo_kd.runs.folder import RunFolder


class TrainedAdapters:
    """Those in a student's checkpoint."""

    def __init__(self, student: Model) -> None:
        assert student.path is not None
        self._student, self._parts = student, dict[str, dict[str, Stored]]()
        for name, stored in backend_of(student.architecture).adapter_tensors(student.path).items():
            module, _, part = name.partition(".lora.")
            self._parts.setdefault(module, {})[part] = stored
        # The embedding and the output layer have no matrices, but may have rows that were trained.
        self._rows = {module: self._parts.pop(module) for module in list(self._parts) if "rows" in self._parts[module]}

    def base(self) -> Model:
        """The student as it was before training."""
        frozen = {f"{module}.weight": parts["base"].load for module, parts in self._parts.items()}
        frozen |= {f"{module}.weight": partial(self._with_first_rows, module) for module in self._rows}
        return replace(with_weights(self._student, frozen), path=None)

    def _with_first_rows(self, module: str) -> Tensor:
        weight, parts = self._student.tensors[f"{module}.weight"], self._rows[module]
        return weight.index_copy_(0, parts["ids"].load(), parts["base"].load().to(weight.dtype))

    def write(self, folder: Path, alpha: float | None, name: str, revision: str | None) -> None:
        """Layers that Megatron fuses each get the whole first matrix, and their rows of the second."""
        student, tensors, targets, rank = self._student, {}, set(), 0
        is_native, is_transposed = student.architecture.is_native, self._is_transposed()
        for module, parts in self._parts.items():
            first = parts["a"].load()
            for layer, second in self._in_hf(module, parts["b"].load(), by_row=True).items():
                tensors[f"base_model.model.{layer}.lora_A.weight"] = first.clone()
                tensors[f"base_model.model.{layer}.lora_B.weight"] = (
                    second.T if is_transposed and is_native else second
                ).clone()
                targets.add(".".join(layer.split(".")[-2:]) if is_native else layer)  # a vision tower has such ends too
            rank = len(first)
        tokens = {}
        for module, parts in self._rows.items():
            ((layer, rows),) = self._in_hf(module, parts["rows"].load(), by_row=False).items()
            tensors[f"base_model.model.{layer}.token_adapter.trainable_tokens_delta"] = rows  # the values, not a change
            tokens[layer] = parts["ids"].load().tolist()
        write_safetensors(folder / "adapter_model.safetensors", tensors)
        config: dict[str, object] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision,
        }
        config |= {"r": rank, "lora_alpha": alpha or rank, "target_modules": sorted(targets)}
        config |= {"fan_in_fan_out": is_transposed} | ({"trainable_token_indices": tokens} if tokens else {})
        write_json(folder / "adapter_config.json", config | {"bias": "none", "inference_mode": True})

    def _in_hf(self, module: str, values: Tensor, *, by_row: bool) -> dict[str, Tensor]:
        is_native = self._student.architecture.is_native
        return for_hf_modules(self._student, module, values, by_row=by_row) if is_native else {module: values}

    def _is_transposed(self) -> bool:
        if isinstance(arch := self._student.architecture, TransformersArchitecture):
            return any(anatomy.is_transposed(arch.skeleton.get_submodule(module)) for module in self._parts)
        return nearest_family(arch, self._student.hf_settings.get("model_type")).transposed


def base_name(run: RunFolder) -> str:
    """`peft` reads a path from the working folder. One from the root would tell whoever gets the adapter of ours.

    It ends in a link with the run's id, so that it finds nothing in another run that has taken this one's place.
    """
    link, here = run.path.resolve() / f".base_{run.state['id'][:8]}", Path.cwd().resolve()
    with contextlib.suppress(OSError):  # it is there already, or the file system has no links
        link.symlink_to(run.base.name)
    base = link if os.path.lexists(link) else link.with_name(run.base.name)
    return f"./{base.relative_to(here).as_posix() if base.is_relative_to(here) and here.parent != here else base.name}"
