"""`train` as a function."""

import json
import logging
import pickle
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_kd.commands.shell import messages_on_stderr
from nemo_kd.commands.train import plan_here
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.errors import RunError, UserError, first_line
from nemo_kd.planning.checks import starts_ranks
from nemo_kd.processes.team import Team, lead_or_follow
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.reading import read_rows

if TYPE_CHECKING:
    from lightning.pytorch import Callback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """What `run` gives back."""

    out_dir: Path
    model: Path
    """The exported student, or the checkpoint if no Hugging Face class fits it or the time limit stopped the run."""
    step: int
    """The step that the run has reached. Under `export.step=best`, `model` may be from an earlier one."""
    metrics: dict[str, Any]
    """The last validation's row of `metrics.jsonl`. It is empty if the run has no validation data."""


def run(*overrides: str, callbacks: Iterable["Callback"] = ()) -> Result:
    """Train as `nemo-kd train` does with these arguments, such as `run("loss=jsd", "out_dir=runs/jsd")`.

    Each rank gets a copy of the Lightning `callbacks`, and afterwards the originals take on the attributes of rank
    0's. A mistake raises `nemo_kd.UserError`. After a signal or an interrupt, the run saves, and then passes it on.
    """
    if wrong := [each for each in overrides if not isinstance(each, str)]:
        raise UserError(f"Each override is a text like 'loss=jsd', and {wrong[0]!r} is not. Unpack a list with *.")
    with messages_on_stderr():
        try:
            requests = read_command_line(list(overrides), "train", "", RunConfig)
        except SystemExit:  # argparse has said why
            raise UserError(f"These are not arguments of `train`: {json.dumps(overrides)}") from None
        if not requests or requests[0].swept is not None or requests[0].config.dry_run:
            raise UserError(
                "nemo_kd.run trains one model. Call it in a loop for a sweep, and use `nemo-kd train` for a dry run "
                "or to print the config."
            )
        (request,), given, signals = requests, list(callbacks), list[int]()
        pickled = _pickled(given) if given else None

        def train(team: Team | None) -> None:
            plan, ranks = plan_here(request, team)

            from nemo_kd.jobs.train import supervise

            ending = supervise(plan, ranks, pickled)
            signals.extend(filter(None, [ending.signal]))
            for callback, attributes in zip(given, ending.callbacks, strict=False):
                _take_on(callback, attributes)

        if lead_or_follow(train, starts_ranks=starts_ranks(requests)):
            raise RunError("The run failed. The job's first task says why.")
    for number in signals:
        signal.raise_signal(number)
    return _result(RunFolder(request.config.out_dir or ""))


def _pickled(callbacks: list["Callback"]) -> bytes:
    """By value, as a rank can't import the classes that a script or a notebook defines."""
    import cloudpickle
    from lightning.pytorch import Callback

    if wrong := [each for each in callbacks if not isinstance(each, Callback)]:
        raise UserError(f"{wrong[0]!r} is not an instance of lightning.pytorch.Callback.")
    try:
        return cloudpickle.dumps(callbacks)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"The callbacks can't be copied to the ranks: {first_line(error)} Open files and the like in `setup`."
        ) from error


def _take_on(callback: "Callback", attributes: dict[str, bytes | None]) -> None:
    for name, value in attributes.items():
        if value is None:
            log.warning("%s.%s can't be pickled, so its value stays on the rank.", type(callback).__name__, name)
        else:
            vars(callback)[name] = pickle.loads(value)  # from this job's rank 0


def _result(folder: RunFolder) -> Result:
    if not (steps := folder.steps()):
        raise RunError(f"The run in {folder.path} stopped before it had saved a step.")
    step, validations = folder.state.get("best_step") or steps[-1], read_rows(folder.metrics)["val"]
    is_exported = folder.state.get("exported_step") == step and folder.hf.is_dir()
    model = folder.hf if is_exported else folder.checkpoint(step)
    return Result(folder.path, model, steps[-1], validations[max(validations)] if validations else {})
