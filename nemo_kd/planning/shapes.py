"""Whether the models' architectures suit the layout, the data, the objective and the export."""

import logging
from collections.abc import Iterator

from nemo_kd.architecture import Architecture, pair_layers
from nemo_kd.architecture.families import has_hf_class
from nemo_kd.architecture.families.advice import export_warning
from nemo_kd.backends import backend_of
from nemo_kd.config.layout import model_problems
from nemo_kd.config.models import ATTENTION_TARGETS
from nemo_kd.config.schema import NO_PAIRS, RunConfig
from nemo_kd.data.teacher.side import TeacherSide
from nemo_kd.errors import Problem, did_you_mean, unused
from nemo_kd.losses import Objective
from nemo_kd.planning.quantizing import block_problems

log = logging.getLogger(__name__)
Shapes = dict[str, Architecture]  # by role


def shape_problems(config: RunConfig, shapes: Shapes, leader: str = "student") -> Iterator[Problem]:
    """The `leader` is the model whose layout the job has."""
    for role, arch in shapes.items():
        yield from backend_of(arch).layout_problems(role, arch, config, leads=role == leader)
        if arch.position_embedding_type == "learned_absolute" and config.data.seq_length > arch.max_positions:
            yield config.invalid("data.seq_length", f"must be at most the {role}'s {arch.max_positions}.")
    parallel = config.parallel
    if parallel.ep > 1 and shapes and not any(arch.num_moe_experts for arch in shapes.values()):
        yield parallel.invalid("parallel.ep", "has no effect, as no model has experts. Remove it.")


def suits_the_run(config: RunConfig, student: Architecture) -> bool:
    """Whether a budget's search may choose this shape."""
    faults = [
        *model_problems("student", student, config.parallel, packed=config.data.pack),
        *block_problems(config, student),
    ]
    named = [name for name, *_ in [*(config.pairs.layers or ()), config.loss.layers or ("embedding",)]]
    has_layers = all(name in pair_layers(student) for name in named)
    return not faults and has_layers and not any(lora_problems(config, student, is_quantized=False))


def lora_problems(config: RunConfig, student: Architecture, *, is_quantized: bool) -> Iterator[Problem]:
    lora, parallel = config.student.lora, config.parallel
    if not lora.rank:
        return
    if is_quantized or student.hybrid_override_pattern:
        kind = "quantized" if is_quantized else "a Mamba stack"
        yield config.invalid("student.lora.rank", f"can't adapt a student that is {kind}. Remove it.")
    elif student.num_moe_experts and set(lora.targets or ()) - set(ATTENTION_TARGETS):
        yield config.invalid(
            "student.lora.targets", f"can't adapt experts. Choose from {', '.join(ATTENTION_TARGETS)}."
        )
    if student.num_layers < (chunks := parallel.pp * (parallel.vpp or 1)):
        reason = f"leaves some of its {chunks} chunks with no layer, and so with no adapter to train. Lower it."
        yield parallel.invalid("parallel.pp", reason)


def own_sequence_problems(config: RunConfig, teacher: Architecture | None, side: TeacherSide | None) -> Iterator[str]:
    if side and (config.pairs.any or config.loss.layers):
        yield f"The column teacher_context {NO_PAIRS}"
    if not (side and teacher) or (length := config.data.seq_length + side.longest_prompt) <= teacher.max_positions:
        return
    text = (
        f"With its own prompts, the teacher may read {length:,} tokens of an example, and has only "
        f"{teacher.max_positions:,} positions. Lower data.seq_length, or shorten the prompts."
    )
    if side.positions and not side.translation:
        yield text
    elif side.longest_prompt:
        log.warning("%s", text)


def training_problems(config: RunConfig, student: Architecture) -> Iterator[Problem]:
    parallel = config.parallel
    if student.num_moe_experts and parallel.tp > 1 and not parallel.sp:
        yield parallel.invalid("parallel.tp", "trains experts only with parallel.sp=true. Add that.")
    if student.hybrid_override_pattern and parallel.recompute != "none":
        yield unused("parallel.recompute", "on a student that is a Mamba stack. Remove it.")
    if not student.num_moe_experts and config.student.router_loss_weight is not None:
        yield unused("student.router_loss_weight", "on a student that has no experts. Remove it.")


def student_export_warning(config: RunConfig, student: Architecture, source: Architecture) -> str | None:
    if config.student.from_scratch:
        warning = export_warning(student, "student.architecture.{}".format)
    else:
        warning = export_warning(student, config.student.prune.key, source)
    outcome = "hf/ is written all the same" if has_hf_class(student) else "no hf/ is written, only NeMo checkpoints"
    return warning and f"The student trains, and {outcome}. {warning}"


def layer_problems(objective: Objective, shapes: Shapes) -> Iterator[str]:
    if objective.tapped and (teacher := shapes.get("teacher")) and not backend_of(teacher).pair_layers(teacher):
        yield "Pairs and loss.layers need a teacher's layers, which transformers keeps to itself. Remove those keys."
        return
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
