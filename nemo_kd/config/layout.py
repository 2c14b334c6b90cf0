"""Whether a layout suits the number of ranks, the batch and a model."""

import math
from collections.abc import Iterator

from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP, Architecture
from nemo_kd.config.schema import ParallelConfig, RunConfig
from nemo_kd.config.teachers import of_teacher
from nemo_kd.errors import Problem


def shard_count(config: RunConfig, world_size: int) -> int:
    """By default, the last stage's ranks of one node share a teacher, as the links within a node are the fastest."""
    on_a_node = config.trainer.devices or world_size // (config.trainer.num_nodes or 1)
    return config.teacher.shards or math.gcd(world_size // config.parallel.pp, on_a_node)


def rank_problems(config: RunConfig, world_size: int) -> Iterator[Problem]:
    parallel = config.parallel
    for name, own in config.by_teacher.items():
        if (ranks := world_size // parallel.pp) % (own.teacher.shards or 1):
            reason = f"must divide the {ranks} rank(s) of the last pipeline stage."
            yield of_teacher(name, own.invalid("teacher.shards", reason))
    if world_size % parallel.fewest_ranks:
        axes = ("tp", "pp", "cp") if world_size % parallel.ranks_per_replica else ("ep",)
        layout = " × ".join(f"parallel.{axis}={getattr(parallel, axis)}" for axis in axes)
        text = f"{world_size} rank(s) (trainer.devices × trainer.num_nodes) can't hold {layout}."
        yield Problem("trainer.devices", "invalid", f"{text} Use a multiple of {parallel.fewest_ranks}.")


def layout_problems(config: RunConfig, world_size: int) -> Iterator[Problem]:
    parallel, data = config.parallel, config.data
    yield from rank_problems(config, world_size)
    replicas = world_size // parallel.ranks_per_replica
    at_once = data.micro_batch_size * replicas * (parallel.pp if parallel.interleaved else 1)
    if not world_size % parallel.fewest_ranks and data.global_batch_size % at_once:
        stages = f" × {parallel.pp} interleaved stages" if parallel.interleaved else ""
        parts = f"data.micro_batch_size={data.micro_batch_size} × {replicas} data-parallel rank(s){stages}"
        yield config.invalid("data.global_batch_size", f"doesn't divide by {parts}. Use a multiple of {at_once}.")


def model_problems(role: str, arch: Architecture, parallel: ParallelConfig, *, packed: bool) -> Iterator[Problem]:
    """Why the teacher or the student can't be built in this layout."""
    sizes: dict[str, int] = {}
    if arch.has(ATTENTION):
        sizes |= {"attention heads": arch.num_attention_heads, "query groups": arch.num_query_groups}
    if arch.has(MLP):
        sizes["MLP neurons"] = arch.ffn_hidden_size
    if arch.moe_shared_expert_intermediate_size:
        sizes["neurons of a shared expert"] = arch.moe_shared_expert_intermediate_size
    if arch.has(MAMBA):
        sizes["Mamba groups"] = arch.mamba_num_groups
    if uneven := " and ".join(f"{size} {name}" for name, size in sizes.items() if size % parallel.tp):
        fitting = [str(tp) for tp in range(1, min(sizes.values()) + 1) if not any(size % tp for size in sizes.values())]
        yield parallel.invalid("parallel.tp", f"doesn't divide the {role}'s {uneven}. It allows {', '.join(fitting)}.")
    if (arch.num_moe_experts or 0) % parallel.ep:
        yield parallel.invalid("parallel.ep", f"doesn't divide the {role}'s {arch.num_moe_experts} experts.")
    if not arch.hybrid_override_pattern:
        return
    # With packing, the state would run on from one example into the next.
    for key, is_set in {"parallel.vpp": parallel.interleaved, "data.pack": packed}.items():
        if is_set:
            yield Problem(key, "invalid", f"The {role} is a Mamba stack, which has no {key}. Remove that.")
    if arch.num_layers % parallel.pp:  # Megatron would leave the last layers out
        yield parallel.invalid("parallel.pp", f"must divide the {arch.num_layers} layers of the {role}'s Mamba stack.")
    if (heads := arch.mamba_num_heads or 0) % (parallel.tp * parallel.cp):
        yield parallel.invalid("parallel.tp", f"× parallel.cp must divide the {role}'s {heads} Mamba heads.")
