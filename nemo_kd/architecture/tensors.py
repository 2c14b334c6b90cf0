"""The tensors and layers of an architecture, under the names of Megatron-Core's local layer spec, and their costs."""

import functools
import math
import re
from collections.abc import Iterator

from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP, Architecture

Shape = tuple[int, ...]

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
VOCABULARY_TENSORS = (EMBEDDING, OUTPUT, "output_layer.bias")  # Megatron pads their rows

MAMBA_CONV_WIDTH = 4

_SPLIT_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_qkv|linear_fc1|in_proj|conv1d|mixer\.norm)\.(weight|bias)$"
    r"|mixer\.(dt_bias|A_log|D)$"
)
_SPLIT_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2|out_proj|rm_head)\.weight$")


@functools.singledispatch
def tensor_shapes(arch: Architecture) -> dict[str, Shape]:
    """Every whole tensor of a language model, in the order of the forward pass."""
    shapes: dict[str, Shape] = {EMBEDDING: (arch.vocab_size, arch.hidden_size)}
    if arch.position_embedding_type == "learned_absolute":
        shapes[POSITIONS] = (arch.max_positions, arch.hidden_size)
    for layer in range(arch.num_layers):
        for block in arch.blocks(layer):
            shapes.update((f"decoder.layers.{layer}.{name}", shape) for name, shape in _BLOCKS[block](arch))
    final_norm = "decoder.final_norm" if arch.hybrid_override_pattern else "decoder.final_layernorm"
    shapes.update(_norm(arch, final_norm, arch.hidden_size))
    if not arch.share_embeddings_and_output_weights:
        shapes[OUTPUT] = (arch.vocab_size, arch.hidden_size)
    return shapes


@functools.singledispatch
def vocabulary_tensors(arch: Architecture) -> tuple[str, str]:
    """The names of the embedding and of the output layer's weight."""
    return EMBEDDING, EMBEDDING if arch.share_embeddings_and_output_weights else OUTPUT


def pair_layers(arch: Architecture) -> list[str]:
    """The layers whose output has the shape [sequence, batch, hidden], and so can be paired."""
    inside = {
        ATTENTION: [".input_layernorm", ".self_attention", ".self_attention.linear_proj"],
        MLP: [".pre_mlp_layernorm", ".mlp", *([] if arch.num_moe_experts else [".mlp.linear_fc2"])],
        MAMBA: [".mixer", ".mixer.out_proj"],
    }
    names = ["embedding"]
    for layer in range(arch.num_layers):
        parts = ["", *(part for block in arch.blocks(layer) for part in inside[block])]
        names += [f"decoder.layers.{layer}{part}" for part in parts]
    return [*names, "decoder.final_layernorm"]


def split_axis(name: str) -> int | None:
    """The axis that tensor parallelism splits; None if every rank holds a copy."""
    return 0 if _SPLIT_BY_ROWS.search(name) else 1 if _SPLIT_BY_COLUMNS.search(name) else None


def sections(arch: Architecture, name: str) -> dict[str, int]:
    """The rows of each part of a fused tensor. A rank holds its share of every part, so they split one by one."""
    if arch.gated_linear_unit and re.search(r"linear_fc1\.(weight|bias)$", name):
        shared = ".shared_experts." in name and arch.moe_shared_expert_intermediate_size
        return dict.fromkeys(("gate", "up"), shared or arch.ffn_hidden_size)
    heads = arch.mamba_num_heads or 0
    inner, state = heads * arch.mamba_head_dim, arch.mamba_num_groups * arch.mamba_state_dim
    if name.endswith("mixer.in_proj.weight"):
        return {"z": inner, "x": inner, "B": state, "C": state, "dt": heads}
    if "mixer.conv1d." in name:
        return {"x": inner, "B": state, "C": state}
    return {}


def _norm(arch: Architecture, name: str, width: int) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (width,)
    if arch.normalization == "LayerNorm":
        yield f"{name}.bias", (width,)


def _linear(name: str, rows: int, columns: int, bias: bool) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (rows, columns)
    if bias:
        yield f"{name}.bias", (rows,)


def _attention(arch: Architecture) -> Iterator[tuple[str, Shape]]:
    queries, keys = arch.num_attention_heads * arch.kv_channels, arch.num_query_groups * arch.kv_channels
    yield from _norm(arch, "input_layernorm", arch.hidden_size)
    yield from _linear("self_attention.linear_qkv", queries + 2 * keys, arch.hidden_size, arch.add_qkv_bias)
    if arch.qk_layernorm:
        yield from _norm(arch, "self_attention.q_layernorm", arch.kv_channels)
        yield from _norm(arch, "self_attention.k_layernorm", arch.kv_channels)
    yield from _linear("self_attention.linear_proj", arch.hidden_size, queries, arch.add_bias_linear)
    if arch.post_norms:
        yield from _norm(arch, "self_attention.linear_proj.post_layernorm", arch.hidden_size)


def _mlp(arch: Architecture) -> Iterator[tuple[str, Shape]]:
    yield from _norm(arch, "pre_mlp_layernorm", arch.hidden_size)
    owners = {"mlp": arch.ffn_hidden_size}
    if arch.num_moe_experts:
        yield from _linear("mlp.router", arch.num_moe_experts, arch.hidden_size, arch.add_bias_linear)
        owners = {f"mlp.experts.local_experts.{expert}": arch.ffn_hidden_size for expert in range(arch.num_moe_experts)}
    if arch.moe_shared_expert_intermediate_size:
        owners["mlp.shared_experts"] = arch.moe_shared_expert_intermediate_size
        yield "mlp.shared_experts.gate_weight", (1, arch.hidden_size)
    for owner, neurons in owners.items():
        rows = neurons * (2 if arch.gated_linear_unit else 1)
        yield from _linear(f"{owner}.linear_fc1", rows, arch.hidden_size, arch.add_bias_linear)
        yield from _linear(f"{owner}.linear_fc2", arch.hidden_size, neurons, arch.add_bias_linear)
    if arch.post_norms:
        yield from _norm(arch, "mlp.linear_fc2.post_layernorm", arch.hidden_size)


def _mamba(arch: Architecture) -> Iterator[tuple[str, Shape]]:
    rows = sections(arch, "mixer.in_proj.weight")
    convolved = rows["x"] + rows["B"] + rows["C"]
    yield from _norm(arch, "norm", arch.hidden_size)
    yield "mixer.in_proj.weight", (sum(rows.values()), arch.hidden_size)
    yield "mixer.conv1d.weight", (convolved, 1, MAMBA_CONV_WIDTH)
    yield "mixer.conv1d.bias", (convolved,)
    yield from ((f"mixer.{name}", (rows["dt"],)) for name in ("dt_bias", "A_log", "D"))
    yield "mixer.norm.weight", (rows["x"],)
    yield "mixer.out_proj.weight", (arch.hidden_size, rows["x"])


_BLOCKS = {ATTENTION: _attention, MLP: _mlp, MAMBA: _mamba}


@functools.singledispatch
def parameter_count(arch: Architecture) -> int:
    return sum(map(math.prod, tensor_shapes(arch).values()))


def forward_flops(arch: Architecture, seq_length: int) -> float:
    """For one token: its matrix products, the output layer's among them, and the causal half of attention."""
    attending = (layer for layer in range(arch.num_layers) if ATTENTION in arch.blocks(layer))
    windows = (min(arch.window(layer) or seq_length, seq_length) for layer in attending)
    keys = sum(window * (1 - window / (2 * seq_length)) for window in windows)  # on average
    return 2 * multiplied_parameters(arch) + 4 * keys * arch.num_attention_heads * arch.kv_channels


@functools.singledispatch
def multiplied_parameters(arch: Architecture) -> float:
    """Those that a token is multiplied with: not the embedding's, nor idle experts'."""
    weights = float(arch.vocab_size * arch.hidden_size)
    for name, shape in tensor_shapes(arch).items():
        if name.startswith("decoder.") and len(shape) == 2:
            share = arch.moe_router_topk / (arch.num_moe_experts or 1) if ".experts." in name else 1
            weights += share * math.prod(shape)
    return weights


def training_flops(student: Architecture, seq_length: int, *, frozen: bool = False) -> float:
    """For one token, forward and backward. `frozen` weights get no gradient."""
    return 3 * forward_flops(student, seq_length) - 2 * multiplied_parameters(student) * frozen
