"""A training job from start to end. This process never imports NeMo: it prepares, starts the ranks, and exports."""

import contextlib
import json
import logging
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from nemo_kd import checkpoints
from nemo_kd.backends.transformers.respelling import has_rope_of_5
from nemo_kd.checkpoints.storage.text import read_json
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.training import ExportConfig
from nemo_kd.data.choice import with_template_defaults
from nemo_kd.errors import HangError, RunError, UserError, refuse
from nemo_kd.export.exporter import export
from nemo_kd.files.atomic import write_text
from nemo_kd.files.hub import source_of
from nemo_kd.files.lease import Lease
from nemo_kd.files.privacy import EVERYONE, OWNER
from nemo_kd.jobs.starting import PRELOAD, ranks_for, run_job
from nemo_kd.planning.devices import uses_gpu
from nemo_kd.planning.lora_tokens import describe_tokens
from nemo_kd.planning.memory import memory_warning
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.children import warm_up
from nemo_kd.processes.placement import Placement, slurm_time_limit
from nemo_kd.processes.signals import handling_signals
from nemo_kd.processes.team import Team
from nemo_kd.report.run import read_run
from nemo_kd.runs.console import Console
from nemo_kd.runs.folder import Fitted, Progress, RunFolder, set_aside
from nemo_kd.runs.origins import origins_of
from nemo_kd.runs.retention import Retention

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """A run that is not finished, and got no signal, has met its time limit."""

    finished: bool
    signal: int | None = None
    callbacks: Sequence[dict[str, bytes | None]] = ()  # the attributes of rank 0's, pickled


def supervise(spec: RunSpec, placement: Placement, team: Team | None = None, callbacks: bytes | None = None) -> Ending:
    """`callbacks` is a pickled list of the user's own, for Lightning."""
    config, folder = spec.config, spec.folder
    with folder.locked() as lease:
        refuse(folder.problems(has_adapters=bool(config.student.lora.rank)))  # it may have changed since the checks
        folder.clear_unfinished()
        if spec.saved.step < spec.max_steps:
            warm_up(uses_gpu(config), PRELOAD)
        if (saved := _last_good_checkpoint(folder)) != spec.saved:
            spec = replace(spec, saved=saved)
        start = spec.start
        folder.restrict_samples(spec.mode)
        if start.step >= start.max_steps or (saved.is_last and start.max_steps <= saved.max_steps):
            key = "trainer.max_epochs" if config.trainer.max_epochs else "trainer.max_steps"
            log.info("The run in %s has finished its %d steps. Raise %s to go on.", folder.path, start.step, key)
            folder.claim("metrics.jsonl")
            folder.forget_metrics_after(start.step)
            _before_exporting_again(folder, config)
            export(folder, start.step, config, spec.mode)
            return Ending(finished=True)

        try:
            fitted, signals = _train(spec, placement, team, lease, callbacks)
        finally:
            if lease.is_ours:
                folder.clear_unfinished()
        if fitted is None:
            return Ending(finished=False, signal=signals[0])
        step, is_finished = fitted.step, fitted.step == start.max_steps or fitted.stopped_by_callback
        if folder.steps()[-1:] != [step]:
            raise RunError(f"The checkpoint of step {step} didn't read back as written. Check the disk, and run again.")
        if fitted.stopped_by_callback:
            log.info("A callback has ended the run at step %d.", step)
        if is_finished:
            export(folder, step, config, spec.mode)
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


def _train(
    spec: RunSpec, placement: Placement, team: Team | None, lease: Lease, callbacks: bytes | None
) -> tuple[Fitted | None, list[int]]:
    """How training ended, or `None` if a signal found the ranks unable to save; and the signals."""
    config, folder, start = spec.config, spec.folder, spec.start
    log.info("%s", spec.data.summary())
    if spec.lora_tokens:
        log.info("%s", describe_tokens(spec))
    if warning := memory_warning(spec, placement.world_size, len(spec.lora_tokens)):
        log.warning("%s", warning)
    if start.step:
        log.info("Resuming from step %d.", start.step)
    ranks = ranks_for(spec, placement, team)

    with contextlib.ExitStack() as stack:
        context = Path(stack.enter_context(tempfile.TemporaryDirectory()), "context")
        checkpoints.write_nemo_context(_as_trained(spec), context)
        _begin(spec)
        log.info("Starting %d rank(s). Their logs are in %s", placement.world_size, ranks.log_dir)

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
        console = Console(start.step, start.max_steps, is_private=not spec.is_public)
        stack.callback(console.close)
        try:
            return run_job(ranks, spec, context, _deadline(config), callbacks, on_message=hear), signals
        except HangError as error:
            if not signals:
                raise
            log.warning("Stopped without saving. %s", error)
            return None, signals


def _as_trained(spec: RunSpec) -> checkpoints.Model:
    """The student with the type, tokenizer, template and stop tokens that training uses."""
    student, data, config = spec.first_student.model, spec.data, spec.config
    tokenizer = data.tokenizer_dir or student.tokenizer_dir
    known = student.generation_config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    taught = spec.stop_tokens if config.on_policy.fraction or data.has_examples else data.stop_token_ids
    stops = list(dict.fromkeys([*taught, *known]))
    changed = {} if set(stops) == set(known) else {"eos_token_id": stops if len(stops) > 1 else stops[0]}
    return replace(
        student,
        dtype=spec.dtype,
        tokenizer_dir=tokenizer and with_template_defaults(tokenizer, config.data.chat_template_kwargs, config.cache),
        generation_config=student.generation_config | changed,
    )


def _begin(spec: RunSpec) -> None:
    folder, config, step, kept = spec.folder, spec.config, spec.start.step, spec.first_student.kept
    has_samples = bool(config.log.samples and len(spec.data.val))
    always = ("config.yaml", "metrics.jsonl", "checkpoints", "logs/rank_0.log")
    folder.claim(*always, *["samples.jsonl"] * has_samples, *["pruning.json"] * bool(kept))
    teacher = spec.recording.teacher if spec.recording else spec.start.settings["teacher.path"]
    folder.note(
        origins=origins_of(config, folder.state.get("origins", {}) if step else {}),
        best_step=None,
        sizes=spec.sizes(spec.built_student),
        contents={"teacher": teacher, "validation": spec.data.validation_fingerprint},
        validates_on_training_data=spec.data.validates_on_training_data,
        **({} if step else {"adapter_base": _adapter_base(spec)}),
    )
    folder.forget_metrics_after(step)
    is_held_out = config.data.held_out_share
    _write_config(folder, config.with_data(val_fraction=spec.data.split.fraction) if is_held_out else config)
    if kept:
        write_text(folder.path / "pruning.json", json.dumps(kept))
    elif not step:
        (folder.path / "pruning.json").unlink(missing_ok=True)


def _adapter_base(spec: RunSpec) -> dict[str, str] | None:
    """Where the Hub has a LoRA student's frozen weights, if it does. A local folder might move or change."""
    source = spec.student_source
    is_plain = source.format == "hf" and not source.skipped and not spec.config.student.prune.requested
    found = source_of(source.path) if is_plain and source.path else None
    if found and source.path and has_rope_of_5(read_json(source.path / "config.json")):
        return None  # peft on transformers 4.57 would rotate it by other settings than training did
    return {"name": found[0], "revision": found[1]} if found else None


def _before_exporting_again(folder: RunFolder, config: RunConfig) -> None:
    """Of a finished run's keys only `export.*` have an effect, unless its own record of the others is lost."""
    try:
        trained = read_run(folder.path).config
    except UserError:
        folder.claim("config.yaml")
        _write_config(folder, config)
    else:
        if ExportConfig().model_dump() | trained.get("export", {}) != (chosen := config.export.model_dump()):
            text = yaml.safe_dump(trained | {"export": chosen}, sort_keys=False, allow_unicode=True)
            write_text(folder.path / "config.yaml", text)
    if "origins" not in folder.state:
        folder.note(origins=origins_of(config, {}))


def _write_config(folder: RunFolder, config: RunConfig) -> None:
    mode = OWNER if config.teacher.system_prompt else EVERYONE
    write_text(folder.path / "config.yaml", to_yaml(config.with_absolute_paths()), mode)


def _deadline(config: RunConfig) -> float | None:
    if (limit := slurm_time_limit()) is None:
        return None
    started, ends = limit
    margin = config.checkpoint.margin_seconds
    return ends - (min((ends - started) / 10, 300) if margin is None else margin)
