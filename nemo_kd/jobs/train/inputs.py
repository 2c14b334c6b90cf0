"""From the plan of a run to what its ranks read: its data, its student as pruned or as saved, and where it starts."""

from dataclasses import dataclass, replace

from nemo_kd import checkpoints
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.data.batching.holdout import Split
from nemo_kd.errors import refuse
from nemo_kd.jobs.train.plan import TrainingPlan, plan_training, warn_of_few_steps
from nemo_kd.jobs.train.resume import continue_from, count_steps, projections, saved_student
from nemo_kd.losses import Objective
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.inputs import Inputs, checked_data, files_for_ranks, prepare, text_mode, tokenize
from nemo_kd.pruning import Pruned, pruned_student
from nemo_kd.runs import migrate
from nemo_kd.runs.folder import Progress, RunFolder


@dataclass(frozen=True, kw_only=True)
class TrainingInputs(Inputs):
    folder: RunFolder
    start: Progress
    objective: Objective
    mode: int  # the most permissions for outputs that hold the user's text


def training_data(plan: TrainingPlan) -> PreparedData:
    """A run keeps the split that it, or its recording, began with."""
    config, saved = plan.config, plan.saved
    if recordings := [own.recording for own in plan.by_teacher.values() if own.recording]:
        data = tokenize(plan, recordings[0].split(config.data))
        for recording in recordings:
            recording.check_data(data)
    else:
        data = tokenize(plan, replace(Split(config.data.held_out_share), **saved.split) if saved.step else None)
        if saved.step and migrate.settings(saved.settings, data)["data.path"] != data.training_fingerprint:
            data = tokenize(plan)  # this is other data, if the user accepts that
    checked_data(plan, data)
    refuse(() if data.has_validation else config.needs_of_validation())
    if config.trainer.max_epochs:
        warn_of_few_steps(config, count_steps(config, data))
    return data


def first_student(plan: TrainingPlan, data: PreparedData) -> Pruned:
    """The student as this job finds it, and what pruning kept if this job prunes."""
    if plan.saved.step:
        student = saved_student(plan)
        checkpoints.check_pickles(plan.folder.checkpoint(plan.saved.step) / "weights", with_modelopt_state=True)
        return Pruned(student, {})
    if not plan.config.student.prune.requested:
        return Pruned(plan.student, {})
    return pruned_student(plan.student, plan.cuts, data, plan.config.cache, uses_gpu(plan.config))


def training_inputs(
    plan: TrainingPlan, data: PreparedData, start: Progress, student: checkpoints.Model
) -> TrainingInputs:
    # A resumed student's weights come with the optimizer's state, but quantizers must be there before either.
    files = files_for_ranks(student, plan.config, with_weights=not start.step or checkpoints.is_quantized(student))
    if start.step and not student.architecture.is_native:  # its trials at loading need real weights
        files = replace(files, weights=student.path)
    return TrainingInputs(
        **vars(prepare(plan, data, files)),
        folder=plan.folder,
        start=replace(start, settings=start.settings | {"projections": projections(plan, student.architecture)}),
        objective=plan.objective(student.architecture),
        mode=text_mode(plan.config, data, plan.folder.path),
    )


def inputs_anew(config: RunConfig) -> TrainingInputs:
    """Every step in turn, for a node that has a cache of its own."""
    plan = plan_training(config)
    data = training_data(plan)
    return training_inputs(plan, data, continue_from(plan, data), first_student(plan, data).model)
