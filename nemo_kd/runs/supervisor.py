"""A training job from start to end. This process never imports NeMo: it prepares, starts the ranks, and exports."""

import contextlib
import functools
import json
import logging
import signal
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_kd import checkpoints
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.errors import HangError, RunError, UserError, refuse
from nemo_kd.files import write_text
from nemo_kd.lease import Lease
from nemo_kd.report.run import read_run
from nemo_kd.runs import inputs
from nemo_kd.runs.children import Rank, warm_up
from nemo_kd.runs.console import Console
from nemo_kd.runs.devices import ranks_for, uses_gpu
from nemo_kd.runs.export import export
from nemo_kd.runs.folder import Progress, RunFolder, set_aside
from nemo_kd.runs.memory import memory_warning
from nemo_kd.runs.placement import Placement, slurm_time_limit
from nemo_kd.runs.plan import Plan, make_plan
from nemo_kd.runs.ranks import CachedInputs
from nemo_kd.runs.resume import check_same_student, continue_from
from nemo_kd.runs.retention import Retention
from nemo_kd.runs.signals import handling_signals
from nemo_kd.runs.team import Team
from nemo_kd.runs.work import Saved, Work

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """A run that is not finished, and got no signal, has met its time limit."""

    finished: bool
    signal: int | None = None


def supervise(plan: Plan, placement: Placement, team: Team | None = None) -> Ending:
    config = plan.config
    folder = RunFolder(config.out_dir or "")
    with folder.locked() as lease:
        folder.clear_unfinished()
        if plan.saved.step < (config.trainer.max_steps or 0):
            warm_up(uses_gpu(config))
        saved = _last_good_checkpoint(folder)
        data = inputs.prepared_data(plan)
        start = continue_from(saved, plan, data)
        if start.step >= start.max_steps:
            log.info(
                "The run in %s has finished its %d steps. Raise trainer.max_steps to go on.", folder.path, start.step
            )
            folder.forget_metrics_after(start.step)
            try:
                read_run(folder.path)
            except UserError:  # the report needs it
                _write_config(folder, config)
            export(folder, start.step)
            return Ending(finished=True)

        try:
            step, signals = _train(plan, placement, team, folder, lease, data, start)
        finally:
            if lease.is_ours:
                folder.clear_unfinished()
        if step is None:
            return Ending(finished=False, signal=signals[0])
        if folder.steps()[-1:] != [step]:
            raise RunError(f"The checkpoint of step {step} didn't read back as written. Check the disk, and run again.")
        if step == start.max_steps:
            export(folder, step)
        else:
            log.info("Saved step %d and stopped. Run the same command again to go on.", step)
        return Ending(step == start.max_steps, next(iter(signals), None))


def _last_good_checkpoint(folder: RunFolder) -> Progress:
    steps = folder.steps()
    if steps and all(folder.set_aside_if_damaged(step) for step in reversed(steps)):
        refuse(folder.problems())
        log.warning("No good checkpoint is left, so the run starts over.")
        if folder.metrics.exists():
            set_aside(folder.metrics)
    return folder.progress()


def _train(
    plan: Plan,
    placement: Placement,
    team: Team | None,
    folder: RunFolder,
    lease: Lease,
    data: PreparedData,
    start: Progress,
) -> tuple[int | None, list[int]]:
    """The step that was saved last, or `None` if a signal found the ranks unable to save; and the signals."""
    config = plan.config
    log.info("%s", data.summary())
    if warning := memory_warning(plan, placement.world_size):
        log.warning("%s", warning)
    if start.step:
        log.info("Resuming from step %d.", start.step)
    student = _student(plan, data, folder, start)

    with contextlib.ExitStack() as stack:
        context = Path(stack.enter_context(tempfile.TemporaryDirectory()), "context")
        work = Work(
            **vars(inputs.forward_work(plan, data, _loaded_first(student, start))),
            folder=folder,
            context=context,
            start=start,
            deadline=_deadline(config),
        )
        checkpoints.write_nemo_context(replace(inputs.as_trained(student.model, data), dtype=work.dtype), context)
        _begin(folder, config, start, student.kept)

        ranks = ranks_for(config, placement, team, folder.path / "logs")
        log.info("Starting %d rank(s). Their logs are in %s", placement.world_size, ranks.log_dir)

        def stop(number: signal.Signals) -> None:
            ranks.ask_to_stop()
            log.info("\nGot %s: saving after this step.", number.name)

        def hear(message: Any) -> None:
            if not lease.is_ours:
                raise RunError(f"Another job took over out_dir={folder.path} while this one was suspended.")
            if isinstance(message, Saved):
                retention.after_save()
            else:
                console(message)

        signals = stack.enter_context(handling_signals(stop))
        retention = stack.enter_context(contextlib.closing(Retention(folder, config.checkpoint)))
        console = stack.enter_context(contextlib.closing(Console(start.step, start.max_steps)))
        cached = CachedInputs(config.cache, functools.partial(_with_this_nodes_cache, work))
        try:
            return ranks.run(_fit, work, on_message=hear, inputs=cached)[0], signals
        except HangError as error:
            if not signals:
                raise
            log.warning("Stopped without saving. %s", error)
            return None, signals


def _student(plan: Plan, data: PreparedData, folder: RunFolder, start: Progress) -> inputs.Student:
    if not start.step:
        return inputs.starting_student(plan, data)
    student = checkpoints.open_model(str(folder.checkpoint(start.step)))
    check_same_student(plan, student.architecture)
    checkpoints.check_pickles(folder.checkpoint(start.step) / "weights", with_modelopt_state=True)
    return inputs.Student(student)


def _loaded_first(student: inputs.Student, start: Progress) -> checkpoints.Model | None:
    """A resumed student's weights come with the optimizer's state, but quantizers must be there before either."""
    return student.model if not start.step or checkpoints.is_quantized(student.model) else None


def _with_this_nodes_cache(work: Work) -> tuple[Work]:
    plan = make_plan(work.config, [])
    data = inputs.prepared_data(plan)
    student = _loaded_first(_student(plan, data, work.folder, work.start), work.start)
    return (replace(work, **vars(inputs.forward_work(plan, data, student))),)


def _fit(rank: Rank, work: Work) -> int:
    from nemo_kd.training.fit import fit

    return fit(rank, work)


def _begin(folder: RunFolder, config: RunConfig, start: Progress, kept: object) -> None:
    folder.note()
    folder.forget_metrics_after(start.step)
    _write_config(folder, config)
    if kept:
        write_text(folder.path / "pruning.json", json.dumps(kept))
    elif not start.step:
        (folder.path / "pruning.json").unlink(missing_ok=True)


def _write_config(folder: RunFolder, config: RunConfig) -> None:
    write_text(folder.path / "config.yaml", to_yaml(config.with_absolute_paths()))


def _deadline(config: RunConfig) -> float | None:
    if (limit := slurm_time_limit()) is None:
        return None
    started, ends = limit
    margin = config.checkpoint.margin_seconds
    return ends - (min((ends - started) / 10, 300) if margin is None else margin)
