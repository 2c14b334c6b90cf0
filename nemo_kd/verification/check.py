"""One case: `train` as a user would run it, and its outputs beside the reference's.

Gradients are read from the exported weights. With a huge epsilon, one step of Adam moves each weight by a fixed
multiple of its gradient, so the check covers the reduction, the optimizer and the checkpoint, and needs no hook.
"""

import contextlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor

from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import Files
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.losses.pairs import PairLoss
from nemo_kd.runs.checks import check_job
from nemo_kd.runs.folder import RunFolder
from nemo_kd.runs.inputs import prepared_data
from nemo_kd.runs.placement import Placement
from nemo_kd.runs.plan import Plan
from nemo_kd.runs.supervisor import supervise
from nemo_kd.verification import reference
from nemo_kd.verification.cases import STUDENT, TEACHER, Case
from nemo_kd.verification.inputs import write_model, write_rows

_GRADIENT_STEP = "optim.lr=16e6 optim.eps=1e6 optim.weight_decay=0 optim.clip_grad=0"
# An epsilon below the gradients' rounding error would blow that error up to a full step, and a high rate
# would grow it from step to step.
_ADAMW = "optim.lr=0.003 optim.eps=1e-3"


@dataclass(frozen=True)
class Outcome:
    """Relative errors, by name. A tensor's is its largest error over the largest change that it should make."""

    metrics: dict[str, float]
    weights: dict[str, float]

    def over(self, tolerance: float) -> dict[str, float]:
        return {name: error for name, error in (self.metrics | self.weights).items() if not error <= tolerance}


def check(case: Case, folder: Path, overrides: Sequence[str] = ()) -> Outcome:
    transformers.logging.disable_progress_bar()
    rows = write_rows(folder / "train.jsonl", [16, 3, 9, 16, 5, 12, 2, 7], seed=1)
    held_out = write_rows(folder / "val.jsonl", [16, 4, 11, 6, 9], seed=2)
    arguments = [
        f"student.path={write_model(folder / 'student', STUDENT | dict(case.student), seed=3)}",
        f"teacher.path={write_model(folder / 'teacher', TEACHER | dict(case.teacher), seed=4)}",
        f"data.path={folder / 'train.jsonl'}",
        f"data.val_path={folder / 'val.jsonl'}",
        f"out_dir={folder / 'run'}",
        f"cache_dir={folder / 'cache'}",
        f"trainer.max_steps={case.steps}",
        *(_GRADIENT_STEP if case.steps == 1 else _ADAMW).split(),
        *("optim.schedule=constant", "optim.warmup_steps=0", "trainer.precision=fp32", "log.tensorboard=false"),
        *("data.seq_length=16", "data.micro_batch_size=2", "data.global_batch_size=8"),
        *case.overrides.split(),
        *overrides,
    ]
    plan = _plan(arguments, case.ranks)
    if plan.data.pack:  # a step must be whole epochs for its mean to be that of the rows
        plan = _plan([*arguments, f"data.global_batch_size={4 * prepared_data(plan).train.epoch_size}"], case.ranks)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        supervise(plan, Placement.alone(case.ranks))
    run = RunFolder(folder / "run")

    expected = reference.Reference(plan.config, _first_projections(plan))
    before = {name: weight.detach().clone() for name, weight in expected.weights().items()}
    with torch.no_grad():
        validation = {f"val_{name}": term.item() for name, term in expected.terms(held_out).items()}
    logged = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    metrics = {
        f"{name} at step {ours['step']}": abs(ours[name] - theirs[name]) / (abs(theirs[name]) or 1)
        for ours, theirs in zip(logged[:-1], [validation, *expected.train(rows)], strict=True)
        for name in theirs
        if name in ours
    }
    after = dict(reference.load(run.hf).named_parameters()) | _saved_projections(run.checkpoint(case.steps))
    weights = {
        name: ((after[name] - weight).abs().max() / (weight - before[name]).abs().max().clamp(min=1e-3)).item()
        for name, weight in expected.weights().items()
    }
    return Outcome(metrics, weights)


def _plan(arguments: list[str], ranks: int) -> Plan:
    (job,) = read_command_line(arguments, "selftest", "", RunConfig)
    return check_job(job, ranks, [])


def _first_projections(plan: Plan) -> list[Tensor]:
    assert plan.teacher is not None
    widths = (plan.student.hidden_size, plan.teacher.architecture.hidden_size)
    loss = PairLoss(plan.objective.pairs, *widths, shared=plan.objective.shared_projection, seed=plan.config.seed)
    return list(loss.parameters())


def _saved_projections(checkpoint: Path) -> dict[str, Tensor]:
    tensors, _ = read_chunked(Files.of(checkpoint / "weights"))
    return {
        f"projection {key.split('.')[-2]}": tensor.unstack(0)[()].load()
        for key, tensor in tensors.items()
        if "kd_projections" in key and not key.startswith("optimizer.")
    }
