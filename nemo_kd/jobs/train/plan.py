"""The plan of a training run: where its student comes from, and whether it suits the layout and the objective."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from nemo_kd.architecture import Architecture
from nemo_kd.architecture.families import export_warning, has_hf_class
from nemo_kd.architecture.tensors import forward_flops, parameter_count
from nemo_kd.backends import backend_of, open_any, open_for
from nemo_kd.backends.transformers.opening import MULTI_TOKEN
from nemo_kd.checkpoints import Model, is_quantized
from nemo_kd.checkpoints.formats.hf_weights import VISION
from nemo_kd.checkpoints.scratch import random_model
from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.prune import PruneConfig, candidate_cuts
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import Problem, collecting, did_you_mean, refuse, unused
from nemo_kd.jobs.train.quantizing import block_problems, quantizing_problems
from nemo_kd.losses import Objective
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.plan import Plan, Planner, role_of
from nemo_kd.planning.teachers import OpenTeacher
from nemo_kd.runs.folder import Progress, RunFolder
from nemo_kd.runs.reading import Sizes

log = logging.getLogger(__name__)

_NOT_FROM_SCRATCH = (
    "student.architecture.* describes only models of the native families, so it goes neither with "
    "student.backend=transformers nor with a teacher that transformers runs. Name a student with student.path."
)


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(Plan):
    folder: RunFolder
    saved: Progress  # of the run that this job resumes
    cuts: Sequence[PruneConfig]  # one, or those that meet `student.prune.parameters`
    shapes: Sequence[Architecture]  # the student's, after each of them
    student_is_checkpoint: bool  # the run's own stands in for a source that is gone

    @property
    def teacher_shape(self) -> Architecture | None:
        return self.teacher.architecture if self.teacher else None

    @property
    def teacher_shapes(self) -> dict[str, Architecture]:
        """Of those that run on the ranks, by name."""
        return {name: own.teacher.architecture for name, own in self.by_teacher.items() if own.teacher}

    def objective(self, student: Architecture) -> Objective:
        return _objective(self.config, student, self.teacher_shape)

    def sizes(self, student: Architecture, start: Progress) -> Sizes:
        dtype = start.source_dtype or str(run_dtype(self.config)).removeprefix("torch.")
        length = self.config.data.seq_length
        teachers = {role_of(name): arch for name, arch in self.teacher_shapes.items()}
        return {
            role: {"parameters": parameter_count(arch), "flops": forward_flops(arch, length), "dtype": dtype}
            for role, arch in (teachers | {"student": student}).items()
        }


def plan_training(config: RunConfig, earlier_problems: Sequence[Problem] = ()) -> TrainingPlan:
    planner, folder, saved = Planner(config, earlier_problems), RunFolder(config.out_dir or ""), Progress()
    problems = planner.problems
    with collecting(problems):
        saved = folder.progress() if config.out_dir else saved

    unless_resuming: list[Problem] = []  # of what only gives the student's first weights
    teacher = planner.open_teachers(unless_resuming, is_patient=bool(saved.step))
    student = _open_student(planner, teacher, unless_resuming)
    if checkpoint := _saved_student(folder) if config.out_dir and unless_resuming else None:
        log.info("%s\nThe run goes on without it, from its checkpoint.", unless_resuming[0].text)
        student = checkpoint
    else:
        problems += unless_resuming

    cuts, shapes = [PruneConfig() if checkpoint else config.student.prune], []
    with collecting(problems):
        if student:
            cuts = candidate_cuts(cuts[0], student.architecture, partial(_suits_the_run, config))
            shapes = [cut.pruned_architecture(student.architecture) for cut in cuts]
    ours, theirs = next(iter(shapes), None), teacher.model.architecture if teacher.model else None
    recording = next((each.recording for each in planner.teachers.values() if each.recording), None)
    begun_at = (recording.seq_length or USUAL_LENGTH) if recording else saved.settings.get("data.seq_length")
    planner.fit(ours, begun_at=begun_at)

    if ours:
        whole = {"student": None if config.student.prune.requested or checkpoint else student}
        whole = {role_of(name): each.model for name, each in planner.teachers.items()} | whole
        problems += backend_of(ours).student_problems(ours, config)
        if not ours.num_moe_experts and config.student.router_loss_weight is not None:
            problems.append(unused("student.router_loss_weight", "on a student that has no experts. Remove it."))
        with collecting(problems):
            quantized = [role for role, model in whole.items() if model and is_quantized(model)]
            refuse(quantizing_problems(config, ours, quantized))
    with collecting(problems):
        if not earlier_problems:
            refuse(_pair_problems(_objective(config, ours, theirs), ours, theirs))

    shared = vars(planner.finish(student))
    plan = TrainingPlan(
        **shared, folder=folder, saved=saved, cuts=cuts, shapes=shapes, student_is_checkpoint=bool(checkpoint)
    )
    _warn_of_export(plan)
    if config.trainer.max_steps:
        warn_of_few_steps(config, config.trainer.max_steps)
    return plan


def _open_student(planner: Planner, opened: OpenTeacher, unless_resuming: list[Problem]) -> Model | None:
    """Its source, which may be the only teacher."""
    config, wanted, teacher = planner.config, planner.config.student, opened.source
    student = planner.open_student(wanted.backend, unless_resuming)
    if wanted.from_scratch and (wanted.backend == "transformers" or (teacher and not teacher.architecture.is_native)):
        planner.problems.append(Problem("student.architecture", "invalid", _NOT_FROM_SCRATCH))
    elif wanted.from_scratch:
        with collecting(unless_resuming):
            if teacher or not config.teacher.path:
                is_own = config.teacher.cross_tokenizer
                student = random_model(wanted, teacher, opened.tokenizer_dir, config.seed, config.cache, is_own)
    elif not wanted.path and teacher and wanted.backend == config.teacher.backend:
        student = teacher
    elif not wanted.path and teacher:
        with collecting(unless_resuming, "teacher.path"):
            student = open_for(wanted.backend, config.teacher.path or "", config.teacher.tokenizer, config.cache)
    return student


def _saved_student(folder: RunFolder) -> Model | None:
    step = next((step for step in reversed(folder.steps()) if not folder.damage(step)), None)
    return open_any(folder.checkpoint(step)) if step else None


def _objective(config: RunConfig, student: Architecture | None, teacher: Architecture | None) -> Objective:
    return config.objective(student.num_layers if student else 0, teacher.num_layers if teacher else 0)


def _suits_the_run(config: RunConfig, student: Architecture) -> bool:
    """Whether a budget's search may choose this shape."""
    backend = backend_of(student)
    faults = [*backend.layout_problems("student", student, config, True), *block_problems(config, student)]
    faults += backend.student_problems(student, config) if config.student.lora.rank else ()
    named = [name for name, *_ in [*(config.pairs.layers or ()), *filter(None, [config.loss.layers])]]
    return not faults and all(name in backend.pair_layers(student) for name in named)


def _pair_problems(objective: Objective, student: Architecture | None, teacher: Architecture | None) -> Iterator[str]:
    shapes = {role: arch for role, arch in {"student": student, "teacher": teacher}.items() if arch}
    for names in objective.tapped:
        for role, name in zip(("student", "teacher"), names, strict=True):
            if role not in shapes or name in (known := backend_of(shapes[role]).pair_layers(shapes[role])):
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


def _warn_of_export(plan: TrainingPlan) -> None:
    keys, shape = plan.config.student, plan.shapes[0]
    if keys.from_scratch:
        warning = export_warning(shape, "student.architecture.{}".format)
    else:
        warning = export_warning(shape, keys.prune.key, plan.student.architecture)
    if warning:
        outcome = "hf/ is written all the same" if has_hf_class(shape) else "no hf/ is written, only NeMo checkpoints"
        log.warning(f"The student trains, and {outcome}. {warning}")
    if VISION in plan.student.skipped:
        text = "The student is only the text model of %s. Its export has no vision tower, unless you set %s."
        log.warning(text, plan.student.path, "student.backend=transformers")
    if MULTI_TOKEN in plan.student.skipped:
        log.warning("transformers doesn't load the %s of %s, so the export has none.", MULTI_TOKEN, plan.student.path)


def warn_of_few_steps(config: RunConfig, steps: int) -> None:
    end = f"trainer.max_steps={steps}" if config.trainer.max_steps else f"the {steps} steps of trainer.max_epochs"
    if config.on_policy.start_step > steps:
        log.warning(
            f"on_policy.start_step={config.on_policy.start_step} comes after {end}, so no step is on-policy. Lower it, "
            "unless you will extend the run."
        )
    elif (full := config.on_policy.start_step + config.on_policy.ramp_steps - 1) > steps:
        log.warning(
            f"on_policy.ramp_steps={config.on_policy.ramp_steps} reaches the full length in step {full}, after {end}. "
            "Short rollouts never teach the student to stop. Lower it, unless you will extend the run."
        )
    if (warmup := config.optim.warmup_steps or 0) > steps:
        log.warning(
            f"optim.warmup_steps={warmup} is longer than {end}, so the learning rate only reaches "
            f"{config.optim.rate(steps, steps):.3g} of optim.lr={config.optim.lr:g}. Shorten the warm-up."
        )
