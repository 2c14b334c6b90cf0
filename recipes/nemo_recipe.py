"""NeMo's own distillation recipe, with our model and your trainer. Copy this file, edit it, and run it.

NeMo's logger, checkpoints and resuming stay in charge. For pruning, on-policy steps and the export, use a preset.
"""

import nemo_run as run

from nemo_kd.recipes import distillation_recipe

STUDENT = "HuggingFaceTB/SmolLM2-135M"  # a Hugging Face id, or a checkpoint in any format
TEACHER = "HuggingFaceTB/SmolLM2-360M"
DATA = ["data/corpus_text_document"]  # Megatron's .bin and .idx files, in the models' tokens
SEQ_LENGTH = 1024
GLOBAL_BATCH_SIZE = 32
STEPS = 1000
DEVICES = 2


def trainer() -> run.Config:
    """Any `nl.Trainer` with a `MegatronStrategy`. This one is data parallel."""
    from nemo import lightning as nl  # not before `distillation_recipe`, which prepares Megatron's import
    from nemo.collections.llm.recipes.precision.mixed_precision import bf16_mixed

    return run.Config(
        nl.Trainer,
        accelerator="auto",
        devices=DEVICES,
        strategy=run.Config(nl.MegatronStrategy, tensor_model_parallel_size=1, pipeline_model_parallel_size=1),
        plugins=bf16_mixed(),
        max_steps=STEPS,
        val_check_interval=min(STEPS, 250),
        limit_val_batches=8,
        log_every_n_steps=1,
        use_distributed_sampler=False,
    )


def recipe() -> run.Partial:
    recipe = distillation_recipe(STUDENT, TEACHER, dir="runs", name="distil")
    recipe.trainer = trainer()
    recipe.data.paths = DATA
    recipe.data.seq_length = SEQ_LENGTH
    recipe.data.global_batch_size = GLOBAL_BATCH_SIZE
    recipe.optim.config.lr = 1e-4
    recipe.optim.lr_scheduler.warmup_steps = STEPS // 20
    return recipe


if __name__ == "__main__":  # nemo-run imports this file again in each task
    run.run(recipe(), executor=run.LocalExecutor(ntasks_per_node=DEVICES, launcher="torchrun"), name="distil")
