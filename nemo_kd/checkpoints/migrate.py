"""Recognizing a model by what earlier releases stored for it. Nothing else has to know of their hashes."""

from dataclasses import asdict
from pathlib import Path

import xxhash

from nemo_kd.checkpoints.model import BY_CONTENT, Identity, Model
from nemo_kd.checkpoints.opening import open_model
from nemo_kd.files.hashing import Stretch, checksum, digest

_SAMPLE_BYTES, _SAMPLE_BLOCK = 2**30, 2**16
STAMP_HINT = (
    "An early release knew this model by its path and its files' times. If it was only copied or downloaded again, "
    "add resume.allow_changes=true."
)
# The fields that `Architecture` had then, in their order.
_FIRST_FIELDS = """num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels vocab_size
    max_positions normalization layernorm_epsilon layernorm_zero_centered_gamma activation gated_linear_unit
    add_bias_linear add_qkv_bias qk_layernorm share_embeddings_and_output_weights position_embedding_type rotary_base
    rotary_percent rotary_interleaved seq_len_interpolation_factor rope_scaling sliding_window num_moe_experts
    moe_router_topk moe_router_pre_softmax hybrid_override_pattern mamba_state_dim mamba_head_dim mamba_num_groups
    mamba_num_heads"""


def is_same_model(model: Model, stored: str, cache_dir: Path) -> bool:
    """Whether a run or a recording that stored this fingerprint, or this stamp, was made with `model`."""
    if not is_stamp(stored):
        return matches(model.identity, stored)
    if stored == stamp(model):
        return True
    # The files have been moved or touched since. What they held is known only from the copy that was made then.
    if not (folder := copy_by_stamp(model, stored, cache_dir)).is_dir():
        return False
    copy = open_model(folder, cache_dir=cache_dir).tensors
    return all(model.tensor_to_write(name, shape).equal(copy[name]) for name, shape in model.shapes.items())


def matches(identity: Identity, fingerprint: str) -> bool:
    return fingerprint == identity.fingerprint or fingerprint == sampled_fingerprint(identity)


def sampled_fingerprint(identity: Identity) -> str:
    """What release 0.1.0 stored for a model of over 1 GiB: a hash of evenly spaced blocks of each tensor."""
    if (share := _SAMPLE_BYTES / max(sum(stretch.size for stretch in identity.weights), 1)) >= 1:
        return identity.fingerprint
    checksums = "".join(checksum(_sample(stretch, share)) for stretch in identity.weights)
    return BY_CONTENT + digest(identity.settings, xxhash.xxh3_128_hexdigest(checksums.encode()))


def _sample(stretch: Stretch, share: float) -> list[Stretch]:
    path, start, size = stretch
    if (count := max(int(size * share) // _SAMPLE_BLOCK, 2)) * _SAMPLE_BLOCK >= size:
        return [stretch]
    return [Stretch(path, start + (size - _SAMPLE_BLOCK) * at // (count - 1), _SAMPLE_BLOCK) for at in range(count)]


def is_stamp(stored: str) -> bool:
    return not stored.startswith(BY_CONTENT)


def stamp(model: Model) -> str:
    """A hash of the files' paths and times, which the earliest runs and recordings hold in place of a fingerprint."""
    settings = {name: value for name, value in asdict(model.architecture).items() if name in _FIRST_FIELDS.split()}
    files = [(span.path.resolve(), span.size, span.path.stat().st_mtime_ns) for span in model.identity.files]
    return digest(settings, str(model.dtype), model.head, files)


def copy_by_stamp(model: Model, stored: str, cache_dir: Path) -> Path:
    """Where the first release kept its copy of a model of this shape and stamp. It hashed the architecture's `repr`."""
    settings = ", ".join(f"{name}={getattr(model.architecture, name)!r}" for name in _FIRST_FIELDS.split())
    return cache_dir / "weights" / digest(1, stored, f"{type(model.architecture).__name__}({settings})", model.dtype)
