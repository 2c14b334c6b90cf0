"""A few steps of one peer, for `step.py`. Arguments: the peer, the shape, its folder. Prints JSON last."""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
from machine import now
from shapes import SHAPES, STEPS, Workload, read_rows


def stock_nemo(shape: Workload, folder: Path, step_ends: list[float]) -> None:
    """NeMo's `DistillationGPTModel` with NeMo's layers. Our portable layer only lets it start without a GPU."""
    import lightning.pytorch as pl
    from megatron.core import tensor_parallel
    from megatron.core.optimizer import OptimizerConfig
    from nemo import lightning as nl
    from nemo.collections.llm.modelopt import DistillationGPTModel

    from nemo_kd import portable
    from nemo_kd.checkpoints import open_model, sharded_weights
    from nemo_kd.modeling.spec import nemo_config

    portable.install()
    fixed = {"loss_mask": torch.ones(shape.length), "position_ids": torch.arange(shape.length)}
    fixed["attention_mask"] = torch.ones(1, shape.length, shape.length, dtype=torch.bool).triu(1)
    samples = [{"tokens": row[:-1], "labels": row[1:]} | fixed for row in read_rows(folder)]

    class Data(pl.LightningDataModule):
        data_sampler = nl.MegatronDataSampler(shape.length, shape.batch, shape.batch)

        def train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(samples)

        val_dataloader = train_dataloader

    class Clock(pl.Callback):
        def setup(self, *_: Any, **__: Any) -> None:
            tensor_parallel.model_parallel_cuda_manual_seed(0)

        def on_train_batch_end(self, *_: Any) -> None:
            step_ends.append(now())

    student, teacher = (open_model(folder / role) for role in ("student", "teacher"))
    model = DistillationGPTModel(
        nemo_config(student.architecture),
        nemo_config(teacher.architecture),
        str(sharded_weights(teacher, folder / "cache")),
        optim=nl.MegatronOptimizerModule(OptimizerConfig(lr=1e-4, use_distributed_optimizer=shape.precision == "bf16")),
    )
    quiet = {"enable_checkpointing": False, "logger": False, "enable_progress_bar": False, "limit_val_batches": 0}
    strategy = nl.MegatronStrategy(pipeline_dtype=shape.dtype, ckpt_async_save=False)
    mixed = [nl.MegatronMixedPrecision("bf16-mixed")] if shape.precision == "bf16" else []
    trainer = nl.Trainer(
        devices=1, max_steps=STEPS, strategy=strategy, plugins=mixed, use_distributed_sampler=False, **quiet
    )
    trainer.callbacks.append(Clock())
    trainer.strategy.store = torch.distributed.HashStore()
    trainer.fit(model, Data())


def trl_chunked(shape: Workload, folder: Path, step_ends: list[float]) -> None:
    """TRL's `DistillationTrainer`, whose loss is chunked, with the forward KL. It gets the rows as its answers."""
    from trl import DistillationConfig, DistillationTrainer

    class Offline(DistillationTrainer):
        def _generate(self, prompts: list[list[int]]) -> tuple[Any, ...]:
            return [row[:1] for row in prompts], [row[1:] for row in prompts], None, None

    options, given = _for_trl(shape, folder, step_ends, {"prompt": read_rows(folder).tolist()})
    Offline(args=DistillationConfig(**options), **given).train()


def trl(shape: Workload, folder: Path, step_ends: list[float]) -> None:
    """TRL's `GKDTrainer`, which holds the full logits, on the data as it is (`lmbda=0`)."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        ids = torch.tensor([row["input_ids"][:-1] for row in rows])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    options, given = _for_trl(shape, folder, step_ends, {"input_ids": read_rows(folder).tolist()})
    GKDTrainer(args=GKDConfig(lmbda=0, **options), data_collator=collate, **given).train()


def _for_trl(shape: Workload, folder: Path, step_ends: list[float], columns: Any) -> tuple[dict[str, Any], ...]:
    """The arguments of a config, and of a trainer."""
    import datasets
    import tokenizers
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(now())

    options = {"output_dir": str(folder / "trl"), "report_to": "none", "save_strategy": "no", "max_steps": STEPS}
    options |= {"bf16": shape.precision == "bf16", "gradient_checkpointing": False}
    options |= {"per_device_train_batch_size": shape.batch, "beta": 0, "temperature": 1}  # β = 0 is the forward KL
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, unk_token="end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    load = transformers.AutoModelForCausalLM.from_pretrained
    return options, {
        "model": load(folder / "student", dtype=torch.float32),  # as master weights
        "teacher_model": load(folder / "teacher", dtype=shape.dtype),
        "train_dataset": datasets.Dataset.from_dict(columns),
        "processing_class": tokenizer,
        "callbacks": [Clock()],
    }


if __name__ == "__main__":
    from nemo_kd.training.speed import peak_memory

    ends: list[float] = []
    {"nemo": stock_nemo, "trl": trl, "trl_chunked": trl_chunked}[sys.argv[1]](
        SHAPES[sys.argv[2]], Path(sys.argv[3]), ends
    )
    seconds = min(later - earlier for earlier, later in itertools.pairwise(ends))
    print("\n" + json.dumps({"step_seconds": seconds, "peak_memory_gb": peak_memory() / 1e9}))
