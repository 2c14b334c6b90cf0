"""`distill` and `teacher_provider`, in place of NeMo's."""

import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer
from torch import nn

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.description import ATTENTION
from nemo_kd.backends import open_for
from nemo_kd.checkpoints import Model
from nemo_kd.data import check_same_vocabulary, count_tokens
from nemo_kd.distillation.model import DistillationGPTModel
from nemo_kd.errors import UserError, refuse
from nemo_kd.modeling.building import build
from nemo_kd.modeling.spec import ModelSpec, PathLike, nemo_config


def distill(
    student_model_path: PathLike,
    teacher_model_path: PathLike,
    data: pl.LightningDataModule,
    trainer: nl.Trainer,
    distillation_config_path: PathLike | None = None,
    log: nl.NeMoLogger | None = None,
    resume: nl.AutoResume | None = None,
    optim: nl.OptimizerModule | None = None,
    tokenizer: Any = None,
    model_transform: Any = None,
) -> Path:
    """Distil with your own trainer and data module, as `llm.distill` does. Returns the experiment's folder.

    The models may be in any format, and are read as data. The only `model_transform` is `llm.peft.LoRA`.
    """
    student, teacher = _open(student_model_path, teacher_model_path)
    if student.tokenizer_dir and teacher.tokenizer_dir:
        check_same_vocabulary(teacher.tokenizer_dir, student.tokenizer_dir)
    own = tokens = None
    if tokenizer in (None, "model"):
        folder = _tokenizer_folder(student, teacher)
        own, tokens, tokenizer = AutoTokenizer(str(folder), use_fast=True), count_tokens(folder), "model"
    model = DistillationGPTModel(
        nemo_config(student.architecture),
        nemo_config(teacher.architecture),
        teacher_model_path,
        distillation_config_path,
        tokenizer=own,
        model_transform=model_transform,
        student_ckpt_path=student_model_path,
        vocab_size=tokens,
    )
    model.config.gradient_accumulation_fusion = True  # not an argument, which checkpoints would pass on to NeMo
    _check_layout(trainer, {"student": student.architecture, "teacher": teacher.architecture})
    return Path(llm.train(model, data, trainer, log=log, resume=resume, optim=optim, tokenizer=tokenizer))


def teacher_provider(config: llm.GPTConfig, ckpt_path: PathLike, tokenizer: Any, trainer: pl.Trainer) -> nn.Module:
    """The frozen teacher's share of this rank: a Megatron model, or under interleaving a `ModuleList` of its chunks.

    `ckpt_path` names a model in any format. Every tensor must match, whatever the strategy's `ckpt_load_strictness`.
    """
    chunks = build(ModelSpec(role="teacher", config=config, weights=ckpt_path, tokenizer=tokenizer), trainer.strategy)
    return (chunks[0] if len(chunks) == 1 else nn.ModuleList(chunks)).requires_grad_(False).eval()


def own_tokenizer(student: PathLike, teacher: PathLike) -> AutoTokenizer:
    """For one of NeMo's data modules, which would otherwise download GPT-2's."""
    return AutoTokenizer(str(_tokenizer_folder(*_open(student, teacher))), use_fast=True)


def _open(student: PathLike, teacher: PathLike) -> tuple[Model, Model]:
    return open_for("megatron", os.fspath(student)), open_for("megatron", os.fspath(teacher))


def _tokenizer_folder(student: Model, teacher: Model) -> Path:
    if not (folder := student.tokenizer_dir or teacher.tokenizer_dir):
        raise UserError("Neither model has a tokenizer. Give one as `tokenizer`, and to the data module.")
    return folder


def _check_layout(trainer: nl.Trainer, models: dict[str, Architecture]) -> None:
    """NeMo's recipe splits each layer over 8 GPUs, and Megatron would answer another machine with a traceback."""
    strategy, ranks = trainer.strategy, trainer.num_devices * trainer.num_nodes
    axes = ("tensor_model", "pipeline_model", "context")
    tp, pp, cp = (getattr(strategy, f"{axis}_parallel_size", 1) for axis in axes)
    problems = [
        f"tensor_model_parallel_size={tp} must divide the {role}'s {model.num_query_groups} key-value groups."
        for role, model in models.items()
        if model.num_query_groups % tp and model.has(ATTENTION)
    ]
    if ranks % (tp * pp * cp):
        problems.append(
            f"The trainer has {ranks} device(s), and its strategy needs a multiple of {tp * pp * cp}. Give the recipe "
            "num_gpus_per_node, or lower tensor_model_parallel_size and the strategy's other sizes."
        )
    if (started := int(os.environ.get("WORLD_SIZE", ranks))) != ranks:
        problems.append(f"{started} task(s) were started for {ranks} device(s). Make num_gpus_per_node match them.")
    refuse(problems)
    if tp == 1:  # NeMo's recipe always turns it on, and with one rank there is nothing to split
        strategy.sequence_parallel = False
