"""A training job from start to end. This process never imports NeMo: it prepares, starts the ranks, and exports."""

import contextlib
import json
import logging
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from nemo_kd import checkpoints
from nemo_kd.backends import backend_of
from nemo_kd.backends.transformers.respelling import has_rope_of_5
from nemo_kd.checkpoints.storage.stored import read_json
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.training import ExportConfig
from nemo_kd.data import PreparedData
from nemo_kd.data.tokenizer import with_template_defaults
from nemo_kd.errors import HangError, RunError, UserError, refuse
from nemo_kd.export.exporter import export
from nemo_kd.files.hashing import digest
from nemo_kd.files.hub import source_of
from nemo_kd.files.lease import Lease
from nemo_kd.files.owned import SCORES
from nemo_kd.files.privacy import EVERYONE, OWNER
from nemo_kd.jobs.starting import run_job
from nemo_kd.jobs.train.inputs import TrainingInputs, first_student, inputs_anew, training_data, training_inputs
from nemo_kd.jobs.train.lora_tokens import describe_tokens
from nemo_kd.jobs.train.memory import memory_warning
from nemo_kd.jobs.train.plan import TrainingPlan
from nemo_kd.jobs.train.resume import continue_from
from nemo_kd.planning.inputs import text_mode
from nemo_kd.processes.placement import slurm_time_limit
from nemo_kd.processes.ranks import Ranks
from nemo_kd.processes.signals import handling_signals
from nemo_kd.runs.console import Console
from nemo_kd.runs.folder import Fitted, Progress, RunFolder, set_aside
from nemo_kd.runs.metrics import is_out_of_patience, was_validated
from nemo_kd.runs.origins import origins_of
from nemo_kd.runs.reading import read_run
from nemo_kd.runs.retention import Retention
from nemo_kd.scoring.scorer import try_out_score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """A run that is not finished, and got no signal, has met its time limit."""

    finished: bool
    signal: int | None = None
    callbacks: Sequence[dict[str, bytes | None]] = ()  # the attributes of rank 0's, pickled


def supervise(plan: TrainingPlan, ranks: Ranks, callbacks: bytes | None = None) -> Ending:
    """`callbacks` is a pickled list of the user's own, for Lightning."""
    config, folder = plan.config, plan.folder
    with folder.locked() as lease:
        refuse(folder.problems(config))  # it may have changed since the checks
        folder.clear_unfinished()
        if plan.saved.step < (config.trainer.max_steps or plan.saved.max_steps or 1):
            ranks.warm_up()
        plan = replace(plan, saved=(saved := _last_good_checkpoint(folder)))
        data = training_data(plan)
        start, mode = continue_from(plan, data), text_mode(config, data, folder.path)
        folder.restrict_answers(mode)
        is_at_its_end = start.step >= start.max_steps or (saved.is_last and start.max_steps <= saved.max_steps)
        if plan.servers and data.has_validation and start.step == start.max_steps:
            is_at_its_end = was_validated(folder, start.step)
        is_judged_anew = (scored := _scored(plan, data, start))["by"] != folder.state.get("scored", scored)["by"]
        if is_at_its_end or (not is_judged_anew and is_out_of_patience(folder, config.trainer.patience, start.step)):
            key = "trainer.max_epochs" if config.trainer.max_epochs else "trainer.max_steps"
            key = key if is_at_its_end else "trainer.patience"
            log.info("The run in %s has finished its %d steps. Raise %s to go on.", folder.path, start.step, key)
            _before_exporting_again(folder, config, start.step)
            export(folder, start.step, config, mode)
            return Ending(finished=True)

        _introduce(plan, data, start, ranks.placement.world_size)
        ranks.warm_up()
        try_out_score(config, data)
        student = first_student(plan, data)
        inputs = training_inputs(plan, data, start, student.model)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                context = Path(scratch, "context")
                backend_of(student.model.architecture).write_context(_as_trained(student.model, inputs), context)
                _begin(plan, inputs, student.kept, scored)
                fitted, signals = _train(
                    inputs, replace(ranks, log_dir=folder.path / "logs"), lease, context, callbacks
                )
        finally:
            if lease.is_ours:
                folder.clear_unfinished()
        if fitted is None:
            return Ending(finished=False, signal=signals[0])
        step, is_finished = fitted.step, fitted.step == start.max_steps or fitted.stopped_by_callback
        if not is_finished and (is_finished := is_out_of_patience(folder, patience := config.trainer.patience, step)):
            log.info("The run ends at step %d, after %d validation(s) that didn't beat its best.", step, patience)
        if folder.steps()[-1:] != [step]:
            raise RunError(f"The checkpoint of step {step} didn't read back as written. Check the disk, and run again.")
        if fitted.stopped_by_callback:
            log.info("A callback has ended the run at step %d.", step)
        if is_finished:
            export(folder, step, config, mode)
        else:
            log.info("Saved step %d and stopped. Run the same command again to go on.", step)
        return Ending(is_finished, next(iter(signals), None), fitted.callbacks)


def _last_good_checkpoint(folder: RunFolder) -> Progress:
    steps = folder.steps()
    if steps and all(folder.set_aside_if_damaged(step) for step in reversed(steps)):
        refuse(folder.problems())
        log.warning("No good checkpoint is left, so the run starts over.")
        for file in filter(Path.exists, (folder.metrics, folder.samples)):
            set_aside(file)
    return folder.progress()


def _introduce(plan: TrainingPlan, data: PreparedData, start: Progress, world_size: int) -> None:
    log.info("%s", data.summary())
    if start.lora_tokens:
        log.info("%s", describe_tokens(data, start.lora_tokens))
    if warning := memory_warning(plan, world_size, len(start.lora_tokens)):
        log.warning("%s", warning)
    if start.step:
        log.info("Resuming from step %d.", start.step)


def _train(
    inputs: TrainingInputs, ranks: Ranks, lease: Lease, context: Path, callbacks: bytes | None
) -> tuple[Fitted | None, list[int]]:
    """How training ended, or `None` if a signal found the ranks unable to save; and the signals."""
    config, folder, start = inputs.config, inputs.folder, inputs.start
    is_public = text_mode(config, inputs.data, Path("/")) == EVERYONE  # a log could lie anywhere
    log.info("Starting %d rank(s). Their logs are in %s", ranks.placement.world_size, ranks.log_dir)
    with contextlib.ExitStack() as stack:

        def stop(number: signal.Signals) -> None:
            ranks.ask_to_stop()
            log.info("\nGot %s: saving after this step.", number.name)

        def hear(message: Any) -> None:
            if not lease.is_ours:
                raise RunError(f"Another job took over out_dir={folder.path} while this one was suspended.")
            if isinstance(message, Progress):  # of a checkpoint that has got its name
                retention.after_save()
            else:
                console(message)

        signals = stack.enter_context(handling_signals(stop))
        retention = stack.enter_context(contextlib.closing(Retention(folder, config)))
        console = Console(start.step, start.max_steps, is_private=not is_public)
        stack.callback(console.close)
        try:
            more, anew = (context, _deadline(config), callbacks), partial(inputs_anew, config)
            return run_job(ranks, "nemo_kd.jobs.train.loop:fit", inputs, *more, anew=anew, on_message=hear), signals
        except HangError as error:
            if not signals:
                raise
            log.warning("Stopped without saving. %s", error)
            return None, signals


def _as_trained(student: checkpoints.Model, inputs: TrainingInputs) -> checkpoints.Model:
    """The student with the type, tokenizer, template and stop tokens that training uses."""
    data, config = inputs.data, inputs.config
    tokenizer = data.tokenizer_dir or student.tokenizer_dir
    known = student.generation_config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    taught = inputs.stop_tokens if config.on_policy.fraction or data.has_examples else data.stop_token_ids
    stops = list(dict.fromkeys([*taught, *known]))
    changed = {} if set(stops) == set(known) else {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    return replace(
        student,
        dtype=inputs.student.dtype,
        tokenizer_dir=tokenizer and with_template_defaults(tokenizer, config.data.chat_template_kwargs, config.cache),
        generation_config=student.generation_config | changed,
    )


def _begin(plan: TrainingPlan, inputs: TrainingInputs, kept: dict[str, Any], scored: dict[str, Any]) -> None:
    """`kept` is what pruning has just kept."""
    folder, config, data, start = plan.folder, plan.config, inputs.data, inputs.start
    has_samples = bool(config.log.samples and len(data.val))
    always = ("config.yaml", "metrics.jsonl", "checkpoints", "logs/rank_0.log")
    folder.claim(
        *always, *["samples.jsonl"] * has_samples, *["pruning.json"] * bool(kept), *[SCORES] * bool(data.scored)
    )
    teachers = [own.teacher_fingerprint for own in plan.by_teacher.values()]
    served = [server.name for server in plan.servers]
    folder.note(
        origins=origins_of(config, folder.state.get("origins", {}) if start.step else {}, served),
        best_step=None,
        sizes=plan.sizes(inputs.student.architecture, start),
        contents={
            "teacher": digest(teachers) if plan.several else teachers[0],
            "validation": data.validation_fingerprint,
        },
        validates_on_training_data=data.validates_on_training_data,
        training_sequences=len(data.train.by_id),
        scored=scored,
        **({} if start.step else {"adapter_base": _adapter_base(plan)}),
    )
    folder.forget_metrics_after(start.step)
    _write_config(folder, config.with_data(val_fraction=data.split.fraction) if config.data.held_out_share else config)
    if kept:
        folder.write("pruning.json", json.dumps(kept))
    elif not start.step:
        (folder.path / "pruning.json").unlink(missing_ok=True)


def _scored(plan: TrainingPlan, data: PreparedData, start: Progress) -> dict[str, Any]:
    """What the scores measure, and from which step on. Those that measured something else choose no best step."""
    config, noted = plan.config, plan.folder.state.get("scored", {})
    asked = [(each.tokens, each.reference) for each in data.scored]
    by = digest(config.score.function, config.longest_scored_answer, asked) if asked else None
    is_unchanged = start.step and noted.get("by", by) == by
    after = noted.get("after", 0) if is_unchanged else start.step
    return {"by": by, "after": after, "is_trained_on": data.scores_training_prompts}


def _adapter_base(plan: TrainingPlan) -> dict[str, str] | None:
    """Where the Hub has a LoRA student's frozen weights, if it does. A local folder might move or change."""
    source = plan.student
    is_plain = source.format == "hf" and not source.skipped and not plan.config.student.prune.requested
    found = source_of(source.path) if is_plain and source.path else None
    if found and source.path and has_rope_of_5(read_json(source.path / "config.json")):
        return None  # peft on transformers 4.57 would rotate it by other settings than training did
    return {"name": found[0], "revision": found[1]} if found else None


def _before_exporting_again(folder: RunFolder, config: RunConfig, step: int) -> None:
    """Of a finished run's keys only `export.*` have an effect, unless its own record of the others is lost."""
    folder.claim("metrics.jsonl")
    folder.forget_metrics_after(step)
    try:
        trained = read_run(folder.path).config
    except UserError:
        _write_config(folder, config)
    else:
        if ExportConfig().model_dump() | trained.get("export", {}) != (chosen := config.export.model_dump()):
            text = yaml.safe_dump(trained | {"export": chosen}, sort_keys=False, allow_unicode=True)
            folder.write("config.yaml", text)
    if "origins" not in folder.state:
        folder.note(origins=origins_of(config, {}))


def _write_config(folder: RunFolder, config: RunConfig) -> None:
    mode = OWNER if config.has_system_prompt else EVERYONE
    folder.write("config.yaml", to_yaml(config.with_absolute_paths()), mode)


def _deadline(config: RunConfig) -> float | None:
    if (limit := slurm_time_limit()) is None:
        return None
    started, ends = limit
    margin = config.checkpoint.margin_seconds
    return ends - (min((ends - started) / 10, 300) if margin is None else margin)
