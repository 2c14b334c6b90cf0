"""From the shards that a reader found to a checked Model."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_kd.architecture import Architecture, tensor_shapes
from nemo_kd.architecture.settings import ArchFields
from nemo_kd.architecture.tensors import EMBEDDING, OUTPUT, VOCABULARY_TENSORS, Shape, sections, split_axis
from nemo_kd.checkpoints.heads import expected_head
from nemo_kd.checkpoints.model import Identity, Layout, Model, stated_settings
from nemo_kd.checkpoints.storage.stored import LazyTensors, Span, Stored, allocate, as_bytes
from nemo_kd.errors import NAMED_AT_MOST, UserError, listed, refuse
from nemo_kd.files.cache import HASHES
from nemo_kd.files.hashing import Stretch, digest

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PASSED_ON = ("format", "path", "generation_config", "skipped", "hf_settings", "megatron_args", "layout")

# A tensor's shards in rank order. A tensor that isn't split has one.
Shards = Sequence[Stored]


@dataclass(kw_only=True)
class Found:
    """What a reader found. `tensors` lists every copy of each tensor, and the copies have to be equal."""

    format: str
    path: Path
    tensors: dict[str, list[Shards]] = field(default_factory=dict)
    settings: ArchFields = field(default_factory=dict)
    files: Sequence[Span]  # those that hold the weights
    tokenizer: Path | str | None = None  # a folder, a file, or a Hugging Face id
    generation_config: dict[str, Any] = field(default_factory=dict)
    hf_settings: dict[str, Any] = field(default_factory=dict)
    megatron_args: dict[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    skipped: tuple[str, ...] = ()

    def shapes(self) -> dict[str, Shape]:
        return {name: _merged_shape(name, copies[0]) for name, copies in self.tensors.items()}


def assemble(found: Found, arch: Architecture, tokenizer_dir: Path | None, cache_dir: Path) -> Model:
    """Check names and shapes now. Shards merge, and copies are compared, when a tensor is read."""
    copies = dict(found.tensors)
    if arch.share_embeddings_and_output_weights and OUTPUT in copies and EMBEDDING in copies:
        copies[EMBEDDING] = [*copies[EMBEDDING], *copies.pop(OUTPUT)]
    kind, head = expected_head(arch, found.shapes())
    expected = tensor_shapes(arch) | head
    if kind == "reward" and OUTPUT not in copies:
        expected.pop(OUTPUT, None)
    refuse(name_problems(found.path, expected, copies))
    problems = (problem for name in expected for problem in _problems(found.path, name, expected[name], copies[name]))
    refuse(itertools.islice(problems, NAMED_AT_MOST))

    tensors, dtypes = LazyTensors(), {name: copies[name][0][0].dtype for name in expected}
    for name, shape in expected.items():
        tensors[name] = partial(_load, found.path, name, shape, list(sections(arch, name).values()), copies[name])
    dtype = statistics.mode(dtypes[name] for name, shape in expected.items() if len(shape) == 2)
    spans = [span for name in expected for shard in copies[name][0] for span in shard.spans]
    spans += [span for span in found.files if span.path.parent.name == "modelopt_state"]  # how it is quantized
    identity = Identity(
        settings=digest(stated_settings(arch), str(dtype), head),
        weights=tuple(dict.fromkeys(Stretch(span.path, span.start, span.size) for span in spans)),
        memory=cache_dir / HASHES,
        files=tuple(found.files),
    )
    return Model(
        architecture=arch,
        tensors=tensors,
        dtype=dtype,
        tokenizer_dir=tokenizer_dir,
        identity=identity,
        kind=kind,
        head=head,
        full_precision=frozenset(name for name in dtypes if dtypes[name] != dtype),
        **{name: getattr(found, name) for name in _PASSED_ON},
    )


def name_problems(where: object, expected: Mapping[str, object], present: Mapping[str, object]) -> Iterator[str]:
    if missing := [name for name in expected if name not in present]:
        yield f"{where} lacks {listed(missing)}. Check that it is whole, and that its settings describe it."
    if extra := [name for name in present if name not in expected]:
        yield f"{where} holds {listed(extra)}, which its settings have no place for. Check that they describe it."


def _merged_shape(name: str, shards: Shards) -> Shape:
    axis = split_axis(name)
    return tuple(size * len(shards) if index == axis else size for index, size in enumerate(shards[0].shape))


def _problems(where: Path, name: str, expected: Shape, copies: list[Shards]) -> Iterator[str]:
    for shards in copies:
        shape = _merged_shape(name, shards)
        padded = name in VOCABULARY_TENSORS and shape[1:] == expected[1:] and shape[:1] >= expected[:1]
        if any(shard.shape != shards[0].shape for shard in shards):
            yield f"{where}: the ranks disagree on the shape of {name}. Their files come from different checkpoints."
        elif shape != expected and not padded:
            yield f"{where}: {name} has the shape {list(shape)}, and the settings make it {list(expected)}."
        if shards[0].dtype not in _DTYPES:
            yield f"{where}: {name} is stored as {shards[0].dtype}. Only fp32, bf16 and fp16 weights are supported."


def _load(where: Path, name: str, shape: Shape, parts: list[int], copies: list[Shards]) -> torch.Tensor:
    tensor = _merge(name, shape, parts, copies[0])
    for copy in copies[1:]:
        if not torch.equal(as_bytes(tensor), as_bytes(_merge(name, shape, parts, copy).to(tensor.dtype))):
            what = f"{name} (and of the output layer that is tied to it)" if name == EMBEDDING else name
            raise UserError(f"{where}: the copies of {what} differ. The files don't come from one saved model.")
    return tensor


def _merge(name: str, shape: Shape, parts: list[int], shards: Shards) -> torch.Tensor:
    if len(shards) == 1:
        return shards[0].load()[: shape[0]]
    whole = allocate(_merged_shape(name, shards), shards[0].dtype)
    for rank, shard in enumerate(shards):
        targets = rank_views(whole, name, parts, rank, len(shards))
        for target, piece in zip(targets, shard.load().split([len(view) for view in targets]), strict=True):
            target.copy_(piece)
    return whole[: shape[0]]


def rank_views(whole: torch.Tensor, name: str, parts: list[int], rank: int, ranks: int) -> list[torch.Tensor]:
    """The views of a whole tensor that, one under the other, make a tensor-parallel rank's shard."""
    axis = split_axis(name)
    if axis is None or ranks == 1:
        return [whole]
    return [part.chunk(ranks, axis)[rank] for part in whole.split(parts or len(whole))]
