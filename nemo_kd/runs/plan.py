"""A config checked against its files and its ranks. No weights load here."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from nemo_kd.architecture import Architecture, pair_layers
from nemo_kd.checkpoints import Model, open_model
from nemo_kd.config.data import DataConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import check_same_vocabulary, load_tokenizer, source_problems, vocabulary_size
from nemo_kd.errors import UserError, did_you_mean, refuse
from nemo_kd.losses import Objective
from nemo_kd.runs.demo_text import with_demo_text


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    data: DataConfig
    teacher: Model | None
    student_source: Model  # before pruning
    student: Architecture
    objective: Objective

    @functools.cached_property
    def vocab_size(self) -> int:
        """The real tokens. Further rows of either model are padding."""
        models = [model for model in (self.student_source, self.teacher) if model]
        rows = min(model.architecture.vocab_size for model in models)
        folder = next((model.tokenizer_dir for model in models if model.tokenizer_dir), None)
        return min(vocabulary_size(load_tokenizer(folder)), rows) if folder else rows


@contextmanager
def collecting(problems: list[str], key: str = "") -> Iterator[None]:
    """Note a user's mistakes and go on, so that all are reported together."""
    try:
        yield
    except UserError as error:
        problems += [f"{key}: {problem}" if key else problem for problem in error.problems]


def make_plan(config: RunConfig, earlier_problems: list[str]) -> Plan:
    problems = list(earlier_problems)
    data = config.data
    with collecting(problems):
        data = with_demo_text(data, config.cache)
        problems += source_problems(data)

    models: dict[str, Model] = {}
    for role, section in (("student", config.student), ("teacher", config.teacher)):
        with collecting(problems, f"{role}.path"):
            if section.path:
                fallback = models["student"].architecture if "student" in models else None
                models[role] = _language_model(open_model(section.path, tokenizer=section.tokenizer, fallback=fallback))
    teacher, source = models.get("teacher"), models.get("student" if config.student.path else "teacher")

    shapes = {"teacher": teacher.architecture} if teacher else {}
    with collecting(problems):
        if source:
            shapes["student"] = config.student.prune.pruned_architecture(source.architecture)
    for role, architecture in shapes.items():
        problems += _shape_problems(config, role, architecture)
    with collecting(problems):
        if teacher and source and source is not teacher and teacher.tokenizer_dir and source.tokenizer_dir:
            check_same_vocabulary(teacher.tokenizer_dir, source.tokenizer_dir)
    with collecting(problems):
        if not earlier_problems:
            objective = config.objective(
                *(shapes[role].num_layers if role in shapes else 0 for role in ("student", "teacher"))
            )
            problems += layer_problems(objective, shapes)
    refuse(problems)
    assert source is not None
    return Plan(config, data, teacher, source, shapes["student"], objective)


def _language_model(model: Model) -> Model:
    if model.kind != "lm":
        raise UserError(f"{model.path} is a {model.kind} model. Distillation needs a language model.")
    return model


def _shape_problems(config: RunConfig, role: str, architecture: Architecture) -> Iterator[str]:
    sizes = {
        "attention heads": architecture.num_attention_heads,
        "query groups": architecture.num_query_groups,
        "MLP neurons": architecture.ffn_hidden_size,
    }
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % config.parallel.tp]:
        fitting = [tp for tp in range(1, min(sizes.values()) + 1) if all(size % tp == 0 for size in sizes.values())]
        yield (
            f"parallel.tp={config.parallel.tp} doesn't divide the {role}'s {' and '.join(uneven)}. "
            f"It allows {', '.join(map(str, fitting))}."
        )
    if (
        architecture.position_embedding_type == "learned_absolute"
        and config.data.seq_length > architecture.max_positions
    ):
        limit = architecture.max_positions
        yield f"data.seq_length={config.data.seq_length} is over the {role}'s {limit} positions. Lower it."


def layer_problems(objective: Objective, shapes: dict[str, Architecture]) -> Iterator[str]:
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


def uses_gpu(config: RunConfig) -> bool:
    return config.trainer.accelerator != "cpu" and torch.cuda.is_available()


def run_dtype(config: RunConfig) -> torch.dtype:
    if config.trainer.precision == "auto":
        return torch.bfloat16 if uses_gpu(config) and torch.cuda.is_bf16_supported(False) else torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[config.trainer.precision]


def device_problems(config: RunConfig, devices: int) -> Iterator[str]:
    found = torch.cuda.device_count()
    if config.trainer.accelerator == "gpu" and not found:
        yield "trainer.accelerator=gpu, but torch finds no GPU. Check the driver, or use trainer.accelerator=cpu."
    elif uses_gpu(config) and devices > found:
        yield f"trainer.devices={devices}, but there are {found} GPU(s). Lower it, or use trainer.accelerator=cpu."
