"""Whether the models' architectures suit the layout, the data and the objective."""

from collections.abc import Iterator

from nemo_kd.architecture import Architecture, pair_layers
from nemo_kd.architecture.description import ATTENTION, MAMBA, MLP
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import did_you_mean
from nemo_kd.losses import Objective

Shapes = dict[str, Architecture]  # by role


def shape_problems(config: RunConfig, shapes: Shapes) -> Iterator[str]:
    for role, arch in shapes.items():
        yield from _split_problems(config, role, arch)
        if arch.hybrid_override_pattern:
            yield from _hybrid_problems(config, role, arch)
        if arch.position_embedding_type == "learned_absolute" and config.data.seq_length > arch.max_positions:
            yield f"data.seq_length={config.data.seq_length} must be at most the {role}'s {arch.max_positions}."
    parallel = config.parallel
    if parallel.ep > 1 and shapes and not any(arch.num_moe_experts for arch in shapes.values()):
        yield f"parallel.ep={parallel.ep} has no effect, as no model has experts. Remove it."


def training_problems(config: RunConfig, student: Architecture) -> Iterator[str]:
    parallel = config.parallel
    if student.num_moe_experts and parallel.tp > 1 and not parallel.sp:
        yield f"With parallel.tp={parallel.tp}, Megatron trains experts only with parallel.sp=true. Add that."
    if not student.num_moe_experts and config.student.router_loss_weight is not None:
        yield "student.router_loss_weight has no effect, as the student has no experts. Remove it."


def _split_problems(config: RunConfig, role: str, arch: Architecture) -> Iterator[str]:
    sizes: dict[str, int] = {}
    if arch.has(ATTENTION):
        sizes |= {"attention heads": arch.num_attention_heads, "query groups": arch.num_query_groups}
    if arch.has(MLP):
        sizes["MLP neurons"] = arch.ffn_hidden_size
    if arch.has(MAMBA):
        sizes["Mamba groups"] = arch.mamba_num_groups
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % config.parallel.tp]:
        fitting = [tp for tp in range(1, min(sizes.values()) + 1) if all(size % tp == 0 for size in sizes.values())]
        yield (
            f"parallel.tp={config.parallel.tp} doesn't divide the {role}'s {' and '.join(uneven)}. "
            f"It allows {', '.join(map(str, fitting))}."
        )
    if (arch.num_moe_experts or 0) % config.parallel.ep:
        yield f"parallel.ep={config.parallel.ep} doesn't divide the {role}'s {arch.num_moe_experts} experts."


def _hybrid_problems(config: RunConfig, role: str, arch: Architecture) -> Iterator[str]:
    parallel = config.parallel
    missing = {
        "parallel.vpp": parallel.interleaved,
        "parallel.recompute": parallel.recompute != "none" and role == "student",
        "data.pack": config.data.pack,  # the state would run on from one example into the next
    }
    yield from (f"The {role} is a Mamba stack, which has no {key}. Remove that." for key in missing if missing[key])
    if arch.num_layers % parallel.pp:  # Megatron would leave the last layers out
        yield f"parallel.pp={parallel.pp} must divide the {arch.num_layers} layers of the {role}'s Mamba stack."
    if (arch.mamba_num_heads or 0) % (parallel.tp * parallel.cp):
        yield f"parallel.tp × parallel.cp must divide the {role}'s {arch.mamba_num_heads} Mamba heads."


def layer_problems(objective: Objective, shapes: Shapes) -> Iterator[str]:
    for names in objective.tapped:
        for role, name in zip(("student", "teacher"), names, strict=True):
            if role not in shapes or name in (known := pair_layers(shapes[role])):
                continue
            if ".experts" in name:
                yield f"The {role}'s {name} can't be paired: an expert's rows depend on the routing. Pair its mlp."
            else:
                yield f"The {role} has no layer {name} to pair.{did_you_mean(name, known, 3)} `describe` lists them."
    widths = {role: architecture.hidden_size for role, architecture in shapes.items()}
    if objective.logit_layers and len(set(widths.values())) > 1:
        yield (
            f"{' and '.join(objective.logit_layers)} can't be compared as logits: they are {widths['student']} and "
            f"{widths['teacher']} wide. Make them a pair, which gets a projection."
        )
