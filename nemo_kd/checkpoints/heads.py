"""What a reward model or BERT holds beyond a language model's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.tensors import OUTPUT, Shape
from nemo_kd.checkpoints.model import Model, ModelKind
from nemo_kd.checkpoints.storage.stored import LazyTensors
from nemo_kd.errors import UserError

LINEAR_HEAD = "rm_head.weight"  # NeMo-Aligner's, and Hugging Face's `score`
TOKEN_TYPES = "embedding.tokentype_embeddings.weight"


def expected_head(arch: Architecture, stored: Mapping[str, Shape]) -> tuple[ModelKind, dict[str, Shape]]:
    """The kind of model that the stored tensors point to, and all that such a head must hold."""
    hidden = arch.hidden_size
    owners = {name.split(".")[0] for name in stored}

    def rows(name: str) -> int:
        return next(iter(stored.get(name, ())), 1)

    if "pooler_head" in owners:
        return "reward", _pooler_head(hidden, rows("pooler_head.dense2.weight"))
    if "rm_head" in owners:
        head = _linear("rm_head", rows(LINEAR_HEAD), hidden)
        return "reward", {name: shape for name, shape in head.items() if name in stored or name == LINEAR_HEAD}
    if "lm_head" not in owners:
        return "lm", {}
    head = _linear("lm_head.dense", hidden, hidden) | {"lm_head.layer_norm.weight": (hidden,)}
    head["output_layer.bias"] = (arch.vocab_size,)
    if arch.normalization == "LayerNorm" or "lm_head.layer_norm.bias" in stored:
        head["lm_head.layer_norm.bias"] = (hidden,)
    if owners & {"pooler", "binary_head"}:
        head |= _linear("pooler.dense", hidden, hidden) | _linear("binary_head", 2, hidden)
    if TOKEN_TYPES in stored:
        head[TOKEN_TYPES] = (rows(TOKEN_TYPES), hidden)
    return "bert", head


def without_head(model: Model) -> Model:
    """The language model under a reward model."""
    if model.kind != "reward":
        raise UserError(f"--drop-head is for reward models, and {model.path} has no reward head.")
    if not model.architecture.share_embeddings_and_output_weights and OUTPUT not in model.tensors:
        raise UserError(
            f"{model.path} has no output layer, so without its head it is no language model. Keep the head."
        )
    return _with_head(model, "lm", {})


def with_new_head(model: Model, scores: int, seed: int = 0) -> Model:
    """An untrained reward model, with ChatLearn's head."""
    generator = torch.Generator().manual_seed(seed)
    head = {
        name: torch.zeros(shape) if name.endswith("bias") else 0.02 * torch.randn(shape, generator=generator)
        for name, shape in _pooler_head(model.architecture.hidden_size, scores).items()
    }
    return _with_head(model, "reward", head)


def _with_head(model: Model, kind: ModelKind, head: dict[str, torch.Tensor]) -> Model:
    body = {name: partial(model.tensors.__getitem__, name) for name in model.shapes if name not in model.head}
    tensors = LazyTensors(body | {name: tensor.clone for name, tensor in head.items()})
    shapes = {name: tuple(tensor.shape) for name, tensor in head.items()}
    identity = model.identity.derived(shapes)
    return replace(model, tensors=tensors, kind=kind, head=shapes, path=None, identity=identity)


def _linear(name: str, rows: int, columns: int) -> dict[str, Shape]:
    return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}


def _pooler_head(hidden: int, scores: int) -> dict[str, Shape]:
    return _linear("pooler_head.dense1", hidden, hidden) | _linear("pooler_head.dense2", scores, hidden)
