"""What a run would do."""

from nemo_kd.architecture.costs import parameter_count
from nemo_kd.planning.lora_tokens import describe_tokens
from nemo_kd.planning.memory import memory_report
from nemo_kd.planning.spec import RunSpec
from nemo_kd.pruning.plan import describe_cut
from nemo_kd.report.sizes import size_rows
from nemo_kd.report.summary import aligned


def dry_run(spec: RunSpec, world_size: int) -> None:
    """Tokenizes into the cache, as the counts need that, and writes nothing to `out_dir`."""
    config, data, start = spec.config, spec.data, spec.start
    print(data.summary())
    print(f"\nAn example, with the tokens that count between ⟦ and ⟧:\n{data.example()}\n")
    if config.student.lora.rank:
        print(describe_tokens(spec))
    for pair in spec.objective.pairs:
        print(f"Pair ({pair.loss}): the student's {pair.student} with the teacher's {pair.teacher}")
    samples = start.consumed_samples + max(start.max_steps - start.step, 0) * config.data.global_batch_size
    print(
        f"Steps {start.step + 1} to {start.max_steps} on {world_size} rank(s): {samples:,} sequences in all, "
        f"{samples / len(data.train.by_id):.3g} epoch(s)."
    )
    if len(spec.shapes) > 1 and not start.step:
        print("\nThe run will compare these shapes, and train the best. The sizes below are those of the first.")
        for shape in spec.shapes:
            print(f"  {parameter_count(shape):,} parameters: {describe_cut(spec.student_source.architecture, shape)}")
    print(f"\n{aligned(size_rows(spec.sizes(spec.student), config.export.dtype))}")
    print(f"\n{memory_report(spec, world_size, len(spec.lora_tokens))}\n")
    print("The config is sound. Nothing was trained.")
