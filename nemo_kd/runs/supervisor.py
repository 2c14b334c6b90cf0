"""A training job from start to end. This process never imports NeMo: it prepares, starts the ranks, and exports."""

import contextlib
import json
import logging
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nemo_kd import checkpoints
from nemo_kd.config.command_line import to_yaml
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.errors import RunError
from nemo_kd.files import staged_folder, write_text
from nemo_kd.report import summary_table, write_report
from nemo_kd.runs import inputs
from nemo_kd.runs.console import Console
from nemo_kd.runs.folder import Progress, RunFolder
from nemo_kd.runs.memory import memory_warning
from nemo_kd.runs.placement import Placement, slurm_time_limit
from nemo_kd.runs.plan import Plan, uses_gpu
from nemo_kd.runs.quantizing import add_quantizers
from nemo_kd.runs.ranks import Rank, Ranks, warm_up
from nemo_kd.runs.resume import check_same_student, continue_from, run_settings
from nemo_kd.runs.work import Work

log = logging.getLogger(__name__)


def supervise(plan: Plan, placement: Placement) -> int:
    """The exit status: 0 if the run is finished or has met its time limit, else that of the signal that stopped it."""
    config = plan.config
    folder = RunFolder(config.out_dir or "")
    with folder.locked() if placement.leads else contextlib.nullcontext():
        saved = folder.progress()
        if saved.step < (config.trainer.max_steps or 0):
            warm_up(uses_gpu(config))
        data = inputs.prepared_data(plan)
        start = continue_from(saved, plan, run_settings(plan, data))
        if start.step < start.max_steps:
            try:
                status = _train(plan, placement, folder, data, start)
            finally:
                if placement.leads:
                    folder.clear_unfinished()
            if status is not None:
                log.info("Saved step %d and stopped. Run the same command again to go on.", folder.progress().step)
                return status if placement.leads else 0  # a launcher would end the lead for another's status
        else:
            log.info(
                "The run in %s has finished its %d steps. Raise trainer.max_steps to go on.", folder.path, start.step
            )
        if placement.leads:
            _finish(folder)
    return 0


def _train(plan: Plan, placement: Placement, folder: RunFolder, data: PreparedData, start: Progress) -> int | None:
    """`None` once the last step is saved; otherwise the status to exit with."""
    config = plan.config
    log.info("%s", data.summary())
    if warning := memory_warning(plan, placement.world_size):
        log.warning("%s", warning)
    if start.step:
        log.info("Resuming from step %d.", start.step)
        student = inputs.Student(checkpoints.open_model(str(folder.checkpoint(start.step))))
        check_same_student(plan, student.model.architecture)
        checkpoints.check_pickles(folder.checkpoint(start.step) / "weights", with_modelopt_state=True)
    else:
        student = inputs.starting_student(plan, data)

    with tempfile.TemporaryDirectory() as scratch:
        # A resumed student's weights come with the optimizer's state, but quantizers must be there before either.
        loaded_first = student.model if not start.step or checkpoints.is_quantized(student.model) else None
        work = Work(
            **vars(inputs.forward_work(plan, data, loaded_first)),
            folder=folder,
            context=Path(scratch, "context"),
            start=start,
            deadline=_deadline(config),
        )
        if placement.leads:
            work.context.mkdir()
            checkpoints.write_nemo_context(
                replace(inputs.as_trained(student.model, data), dtype=work.dtype), work.context
            )
            _begin(folder, config, start, student.kept)

        ranks = Ranks(placement, folder.path / "logs", on_gpu=uses_gpu(config))
        log.info("Starting %d rank(s). Their logs are in %s", len(placement.ranks), ranks.log_dir)
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(_on_signals(ranks.ask_to_stop))
            console = (
                stack.enter_context(contextlib.closing(Console(start.step, start.max_steps)))
                if placement.leads
                else print
            )
            last_step = ranks.run(_fit, work, on_message=console)[0]
    return None if last_step == start.max_steps else 128 + signals[0] if signals else 0


def _fit(rank: Rank, work: Work) -> int:
    from nemo_kd.training.fit import fit

    return fit(rank, work)


def _begin(folder: RunFolder, config: RunConfig, start: Progress, kept: object) -> None:
    folder.mark(folder.exported_step if start.step else None)
    folder.clear_unfinished()
    folder.forget_metrics_after(start.step)
    write_text(folder.path / "config.yaml", to_yaml(config.with_absolute_paths()))
    if kept:
        write_text(folder.path / "pruning.json", json.dumps(kept))
    elif not start.step:
        (folder.path / "pruning.json").unlink(missing_ok=True)


def _deadline(config: RunConfig) -> float | None:
    if (limit := slurm_time_limit()) is None:
        return None
    started, ends = limit
    margin = config.checkpoint.margin_seconds
    return ends - (min((ends - started) / 10, 300) if margin is None else margin)


@contextlib.contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Yields the signals received. Each asks for a save, except a second Ctrl-C, which stops at once."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)
        log.info("\nGot %s: saving after this step.", signal.Signals(number).name)
        stop()

    numbers = (
        (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
    )
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _finish(folder: RunFolder) -> None:
    """Export the newest checkpoint, unless that is done, and show the result."""
    step = folder.progress().step
    student = checkpoints.open_model(str(folder.checkpoint(step)))
    exportable = checkpoints.has_hf_class(student.architecture)
    if folder.exported_step != step or (exportable and not folder.hf.is_dir()):
        try:
            if exportable:
                with staged_folder(folder.hf) as staged:
                    checkpoints.write_hf(student, staged)
                    if checkpoints.is_quantized(student):
                        add_quantizers(student, staged)
            write_report(folder.path)
            folder.mark(step)
        except OSError as error:
            raise RunError(f"Step {step} is saved, but exporting it failed: {error}. Run the command again.") from error
    print(summary_table(folder.path))
    where = folder.hf if exportable else f"{folder.checkpoint(step)} (no Hugging Face class fits it)"
    print(f"\nThe student is in {where}\nThe report is {folder.path / 'report.html'}")
