"""What every reader gives and every writer takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.tensors import OUTPUT, Shape
from nemo_kd.checkpoints.storage.stored import LazyTensors, Span
from nemo_kd.errors import UserError
from nemo_kd.files.hashing import Stretch, content_hash, digest

ModelKind = Literal["lm", "reward", "bert"]
Names = Literal["legacy", "local", "transformer_engine"]
BY_CONTENT = "content:"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a checkpoint is spread over per-rank files, and what it calls its tensors."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    names: Names = "transformer_engine"
    iteration: int | Literal["release"] = "release"


@dataclass(frozen=True)
class Identity:
    """Tells whether two models are the same, wherever they lie. Nothing is read until a hash is asked for."""

    settings: str
    weights: tuple[Stretch, ...] = ()
    memory: Path | None = None
    """Where the hash of the weights is remembered."""
    files: tuple[Span, ...] = ()
    """Those that hold the weights."""

    @cached_property
    def fingerprint(self) -> str:
        """What runs, recordings and the cache know it by. It covers every byte of every tensor."""
        return BY_CONTENT + digest(self.settings, content_hash(self.weights, self.memory))

    def derived(self, *change: object) -> "Identity":
        """That of a model which is computed from this one."""
        return Identity(digest(self.fingerprint, change))


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model in no particular format or layout. Derive one from another with `dataclasses.replace`.

    `tensors` holds whole tensors under the names of `tensor_shapes`. A reader's mapping is lazy: each look-up reads
    from disk, and gives a tensor that the caller owns. Writers store them in `dtype`.
    """

    architecture: Architecture
    tensors: Mapping[str, torch.Tensor] = field(repr=False)
    dtype: torch.dtype = torch.float32
    format: str = "nemo"  # a key of `FORMATS`
    path: Path | None = None  # None if derived
    tokenizer_dir: Path | None = None
    generation_config: dict[str, Any] = field(default_factory=dict)
    identity: Identity
    kind: ModelKind = "lm"

    head: Mapping[str, Shape] = field(default_factory=dict)  # the tensors that a reward model or BERT adds
    full_precision: frozenset[str] = frozenset()  # the tensors that a half-precision source keeps in fp32
    skipped: tuple[str, ...] = ()  # what else the source holds, in words: "optimizer state"

    unquantized: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)  # before its quantizers
    # What only one format can say, kept for the way back to it.
    hf_settings: dict[str, Any] = field(default_factory=dict)
    megatron_args: dict[str, Any] = field(default_factory=dict, repr=False)
    layout: Layout | None = None

    @property
    def shapes(self) -> dict[str, Shape]:
        shapes = tensor_shapes(self.architecture) | dict(self.head)
        if self.kind == "reward" and OUTPUT not in self.tensors:  # it has no use for one
            shapes.pop(OUTPUT, None)
        return shapes

    @property
    def stop_tokens(self) -> list[int]:
        """Those that its settings name. Its tokenizer may have another."""
        ids = self.generation_config.get("eos_token_id", self.hf_settings.get("eos_token_id"))
        return [ids] if isinstance(ids, int) else list(ids or ())

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name in self.full_precision else self.dtype

    def tensor_to_write(self, name: str, shape: Shape) -> torch.Tensor:
        tensor = self.tensors[name]
        assert tensor.shape == shape, f"{name} has the shape {tuple(tensor.shape)}, not {shape}"
        cast = tensor.detach().to("cpu", self.dtype_of(name))
        if cast.dtype == torch.float16 != tensor.dtype and (cast.isinf() & tensor.isfinite().cpu()).any():
            raise UserError(f"{name} reaches {tensor.abs().max():.3g}, which fp16 can't hold. Choose bf16 or fp32.")
        return cast


def with_weights(model: Model, weights: Mapping[str, Callable[[], torch.Tensor]]) -> Model:
    """Each of `weights` is a function that gives the tensor, in place of the model's own."""
    own = {name: partial(model.tensors.__getitem__, name) for name in model.tensors}
    return replace(model, tensors=LazyTensors({**own, **weights}))


def stated_settings(architecture: Architecture) -> dict[str, object]:
    """Those that differ from their defaults, so that a release with one more setting gives the same hash."""
    values = {field.name: (getattr(architecture, field.name), field.default) for field in fields(architecture)}
    return {name: value for name, (value, default) in values.items() if value != default}
