"""Settings that work, and that a user is unlikely to have meant."""

from collections.abc import Iterator

from nemo_kd.checkpoints.formats.hf_tower import VISION
from nemo_kd.planning.spec import RunSpec


def cautions(spec: RunSpec) -> Iterator[str]:
    config = spec.config
    length, warmup, steps = config.data.seq_length, config.optim.warmup_steps, 0
    if spec.job == "train" and (warmup or config.on_policy.start_step > 1):  # counting an epoch tokenizes the data
        steps = spec.max_steps
    end = f"trainer.max_steps={steps}" if config.trainer.max_steps else f"the {steps} steps of trainer.max_epochs"
    models = {"teacher": spec.teacher, "student": spec.shapes[0] if spec.job != "record" else None}
    limits = [
        f"the {role}'s {model.max_positions:,}"
        for role, model in models.items()
        if model and model.position_embedding_type == "rope" and length > model.max_positions
    ]
    if limits:
        yield (
            f"data.seq_length={length} is above {' and '.join(limits)} positions (max_position_embeddings), beyond "
            "which predictions may be poor. Lower it, unless you are extending the context."
        )
    if spec.job == "train" and VISION in spec.student_source.skipped:
        yield f"The student is only the text model of {spec.student_source.path}. Its export has no vision tower."
    if steps and config.on_policy.start_step > steps:
        yield (
            f"on_policy.start_step={config.on_policy.start_step} comes after {end}, so no step is "
            "on-policy. Lower it, unless you will extend the run."
        )
    if warmup and steps and warmup > steps:
        yield (
            f"optim.warmup_steps={warmup} is longer than {end}, so the learning rate only reaches "
            f"{config.optim.rate(steps, steps):.3g} of optim.lr={config.optim.lr:g}. Shorten the warm-up."
        )
