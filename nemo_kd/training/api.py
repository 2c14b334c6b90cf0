"""`distill`, in place of NeMo's."""

import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer

from nemo_kd.data import check_same_vocabulary, count_tokens
from nemo_kd.distillation.model import DistillationGPTModel
from nemo_kd.errors import UserError
from nemo_kd.modeling.nemo_config import nemo_config
from nemo_kd.planning.models import open_language_model


def distill(
    student_model_path: str | os.PathLike[str],
    teacher_model_path: str | os.PathLike[str],
    data: pl.LightningDataModule,
    trainer: nl.Trainer,
    distillation_config_path: str | os.PathLike[str] | None = None,
    log: nl.NeMoLogger | None = None,
    resume: nl.AutoResume | None = None,
    optim: nl.OptimizerModule | None = None,
    tokenizer: Any = None,
    model_transform: Any = None,
) -> Path:
    """Distil with your own trainer and data module, as `llm.distill` does. Returns the experiment's folder.

    The models may be in any format, and are read as data. The only `model_transform` is `llm.peft.LoRA`.
    """
    student = open_language_model(os.fspath(student_model_path))
    teacher = open_language_model(os.fspath(teacher_model_path), like=student)
    if student.tokenizer_dir and teacher.tokenizer_dir:
        check_same_vocabulary(teacher.tokenizer_dir, student.tokenizer_dir)
    own = tokens = None
    if tokenizer in (None, "model"):
        if not (folder := student.tokenizer_dir or teacher.tokenizer_dir):
            raise UserError("Neither model has a tokenizer. Give one as `tokenizer`.")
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
    return Path(llm.train(model, data, trainer, log=log, resume=resume, optim=optim, tokenizer=tokenizer))
