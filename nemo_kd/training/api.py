"""`distill`, in place of NeMo's."""

import os
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer

from nemo_kd.checkpoints import open_model
from nemo_kd.data import check_same_vocabulary
from nemo_kd.errors import UserError
from nemo_kd.training.gpt_config import gpt_config
from nemo_kd.training.model import DistillationGPTModel, refuse_model_transform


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

    The models may be in any format, and are read as data. A `model_transform` is refused.
    """
    refuse_model_transform(model_transform)
    student = open_model(os.fspath(student_model_path))
    teacher = open_model(os.fspath(teacher_model_path), fallback=student.architecture)
    if student.tokenizer_dir and teacher.tokenizer_dir:
        check_same_vocabulary(teacher.tokenizer_dir, student.tokenizer_dir)
    own = None
    if tokenizer in (None, "model"):
        if not (folder := student.tokenizer_dir or teacher.tokenizer_dir):
            raise UserError("Neither model has a tokenizer. Give one as `tokenizer`.")
        own, tokenizer = AutoTokenizer(str(folder), use_fast=True), "model"
    model = DistillationGPTModel(
        gpt_config(student.architecture),
        gpt_config(teacher.architecture),
        teacher_model_path,
        distillation_config_path,
        tokenizer=own,
        student_ckpt_path=student_model_path,
    )
    return Path(llm.train(model, data, trainer, log=log, resume=resume, optim=optim, tokenizer=tokenizer))
