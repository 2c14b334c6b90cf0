"""The work of a run that needs no ranks, done ahead of it: by `dry_run=true` to show it, or by `prepare` to keep it."""

import os

from nemo_kd.architecture.tensors import parameter_count
from nemo_kd.jobs.train.inputs import first_student, training_data
from nemo_kd.jobs.train.lora_tokens import describe_tokens
from nemo_kd.jobs.train.memory import memory_report
from nemo_kd.jobs.train.plan import TrainingPlan
from nemo_kd.jobs.train.resume import continue_from, expected_student
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.inputs import files_for_ranks
from nemo_kd.processes.placement import END_CHAIN
from nemo_kd.pruning.plan import describe_cut
from nemo_kd.report.summary import aligned
from nemo_kd.runs.reading import size_rows
from nemo_kd.scoring.scorer import try_out_score


def dry_run(plan: TrainingPlan, world_size: int) -> None:
    """Tokenizes into the cache, as the counts need that. It prunes nothing, and writes nothing to `out_dir`."""
    config, data = plan.config, training_data(plan)
    start, student = continue_from(plan, data), expected_student(plan)
    try_out_score(config, data)
    print(data.summary())
    print(f"\nAn example, with the tokens that count between ⟦ and ⟧:\n{data.example()}\n")
    if config.student.lora.rank:
        print(describe_tokens(data, start.lora_tokens))
    for pair in plan.objective(student).pairs:
        print(f"Pair ({pair.loss}): the student's {pair.student} with the teacher's {pair.teacher}")
    samples = start.consumed_samples + max(start.max_steps - start.step, 0) * config.data.global_batch_size
    print(
        f"Steps {start.step + 1} to {start.max_steps} on {world_size} rank(s): {samples:,} sequences in all, "
        f"{samples / len(data.train.by_id):.3g} epoch(s)."
    )
    if len(plan.shapes) > 1 and not start.step:
        print("\nThe run will compare these shapes, and train the best. The sizes below are those of the first.")
        for shape in plan.shapes:
            print(f"  {parameter_count(shape):,} parameters: {describe_cut(plan.student.architecture, shape)}")
    print(f"\n{aligned(size_rows(plan.sizes(student, start), config.export.dtype))}")
    print(f"\n{memory_report(plan, world_size, len(start.lora_tokens))}\n")
    print("The config is sound. Nothing was trained.")


def prepare_ahead(plan: TrainingPlan) -> None:
    config, data = plan.config, training_data(plan)
    try_out_score(config, data)
    print(data.summary())
    if config.dry_run:
        return
    is_before_gpus = END_CHAIN in os.environ and config.trainer.accelerator == "gpu" and not uses_gpu(config)
    if is_before_gpus and config.student.prune.requested and not plan.saved.step:
        print("Pruning is left to the first job with a GPU.")
    elif not plan.saved.step:
        files_for_ranks(first_student(plan, data).model, config)
    for teacher in filter(None, (own.teacher for own in plan.by_teacher.values())):
        files_for_ranks(teacher, config)
    print(f"Ready to train, with cache_dir={config.cache}")
