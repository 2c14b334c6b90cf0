"""One case: `train` as a user would run it, and its outputs beside the reference's.

Gradients are read from the exported weights. With a huge epsilon, one step of Adam moves each weight by a fixed
multiple of its gradient, so the check covers the reduction, the optimizer and the checkpoint, and needs no hook.
"""

import contextlib
import functools
import io
import json
import math
import pickle
import re
import shutil
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import CheckpointFiles
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.train import supervise
from nemo_kd.jobs.train.inputs import training_data
from nemo_kd.jobs.train.plan import TrainingPlan, plan_training
from nemo_kd.planning import checks
from nemo_kd.planning.devices import ranks_for
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.ranks import Ranks
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification import texts
from nemo_kd.verification.answers import Sampler
from nemo_kd.verification.cases import PACK, STUDENT, TEACHER, Case
from nemo_kd.verification.inputs import LabeledRow, write_model, write_rows
from nemo_kd.verification.own_tokens import OwnTokens
from nemo_kd.verification.reference import Reference, load

Train = Callable[[TrainingPlan, Ranks], object]
ROUNDING_MARGIN = 2
"""In bf16, an error may be this many times that of `transformers` in bf16 on the same case."""

_GRADIENT_STEP = "optim.lr=16e6 optim.eps=1e6 optim.weight_decay=0 optim.clip_grad=0"
_BF16_GRADIENT_STEP = f"{_GRADIENT_STEP} optim.lr=1024e6"  # so large that rounding the old weight hides nothing
# An epsilon below the gradients' rounding error would blow that error up to a full step, and a high rate
# would grow it from step to step.
_ADAMW = "optim.lr=0.003 optim.eps=1e-3"


class Outcome(NamedTuple):
    """Relative errors, by name. A tensor's is relative to the change that it should make."""

    metrics: dict[str, float]
    weights: dict[str, float]
    allowed: dict[str, float]

    def wrong(self) -> dict[str, tuple[float, float]]:
        """Each error that is too large, with its limit."""
        errors = self.metrics | self.weights
        return {name: (error, self.allowed[name]) for name, error in errors.items() if not error <= self.allowed[name]}


class _Trace(NamedTuple):
    rows: list[dict[str, float]]  # the first validation's, then each step's
    weights: dict[str, Tensor]


def train_as_the_command(plan: TrainingPlan, ranks: Ranks) -> None:
    callbacks = None
    if plan.config.trainer.precision == "bf16" and plan.config.on_policy.fraction:
        from nemo_kd.verification.watching import NoteAnswers

        callbacks = pickle.dumps([NoteAnswers(Path(str(plan.config.out_dir)).parent)])
    supervise(plan, ranks, callbacks=callbacks)


def train_quietly(plan: TrainingPlan, ranks: int, train: Train = train_as_the_command) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train(plan, ranks_for(plan.config, Placement.alone(ranks)))


def check(
    case: Case,
    folder: Path,
    overrides: Sequence[str] = (),
    train: Train = train_as_the_command,
    reference: type[Reference] = Reference,
) -> Outcome:
    """Another way to `train` must leave its metrics, its last checkpoint and `hf/` as the command does."""
    transformers.logging.disable_progress_bar()
    own, rows, held_out = write_inputs(case, folder)
    plan, ours = _train(case, folder, overrides, train)
    sampled = {line for file in folder.glob("sampled_*.txt") for line in file.read_text().splitlines()}
    answer = Sampler(plan.config, own, _samples(plan, rows), sampled).answered_rows

    def trace(run: Reference) -> _Trace:
        return _Trace([run.validate(held_out), *run.train(rows, answer)], run.weights())

    in_float64 = reference(plan.config, torch.float64, own)
    before, exact = in_float64.weights(), trace(in_float64)
    # Rounding to bf16 moves single entries a lot, and averages out over a tensor, while a wrong gradient doesn't.
    errors = functools.partial(_errors, before=before, norm=2 if case.bf16 else torch.inf)
    metrics, weights = errors(ours, exact)
    if not case.bf16:
        return Outcome(metrics, weights, dict.fromkeys(metrics | weights, case.tolerance))
    of_metrics, of_weights = errors(trace(reference(plan.config, torch.bfloat16, own)), exact)
    typical = statistics.median(of_weights.values())
    allowed = {name: ROUNDING_MARGIN * max(error, typical) for name, error in of_weights.items()}
    allowed |= dict.fromkeys(metrics, ROUNDING_MARGIN * max(*of_metrics.values(), torch.finfo(torch.bfloat16).eps / 2))
    allowed |= {name: max(allowed[name], case.tolerance) for name in metrics if "grad_norm" in name}
    # A teacher of a single row has about a ninth of the tokens, over which rounding averages out a third as well.
    allowed |= {name: 3 * allowed[name] for name in metrics if "/" in name}
    if case.resumed_with is not None:
        # Lost master weights would pass for rounding. Beside a run without a break, which rounds alike, they show.
        shutil.rmtree(folder / "run")
        _, unbroken = _train(replace(case, resumed_with=None), folder, overrides, train)
        _, drift = errors(ours._replace(rows=[]), unbroken._replace(rows=[]))
        drift = {f"{name}, beside an unbroken run,": error for name, error in drift.items()}
        weights, allowed = weights | drift, allowed | dict.fromkeys(drift, typical / 4)
    return Outcome(metrics, weights, allowed)


def write_inputs(case: Case, folder: Path) -> tuple[OwnTokens | None, list[LabeledRow], list[LabeledRow]]:
    """Returns the case's own tokens, if it has text, and its training and validation rows."""
    others, dtype = list(case.others), torch.bfloat16 if case.bf16 else torch.float32
    own = OwnTokens(case.text, others) if case.text else None
    models = {"student": STUDENT, "teacher": TEACHER, **dict.fromkeys(others, TEACHER)}
    for seed, (name, usual) in enumerate(models.items(), 3):
        tokenizer = own and (own.teacher if name == "teacher" else own.student).tokenizer
        sizes = {"vocab_size": len(tokenizer) + seed, "max_position_embeddings": 256} if tokenizer else {}
        settings = {**usual, **case.others[name], **sizes} if name in others else usual | sizes | getattr(case, name)
        write_model(folder / name, settings, seed, dtype, tokenizer)
    train, val = folder / "train.jsonl", folder / "val.jsonl"
    if own:
        return own, own.write_rows(train, texts.TRAINING), own.write_rows(val, texts.HELD_OUT)
    return (
        None,
        write_rows(train, [16, 3, 9, 16, 5, 12, 2, 7], 1, others),
        write_rows(val, [16, 4, 11, 6, 9], 2, others),
    )


def arguments_for(case: Case, folder: Path, more: Sequence[str] = ()) -> list[str]:
    keys = [
        *(f"student.path={folder / 'student'}", f"teacher.path={folder / 'teacher'}"),
        *(f"data.path={folder / 'train.jsonl'}", f"data.val_path={folder / 'val.jsonl'}"),
        *(f"out_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}"),
        *(f"trainer.max_steps={case.steps}", f"trainer.precision={'bf16' if case.bf16 else 'fp32'}"),
        *(_ADAMW if case.steps > 1 else _BF16_GRADIENT_STEP if case.bf16 else _GRADIENT_STEP).split(),
        *("optim.schedule=constant", "optim.warmup_steps=0", "log.tensorboard=false", "trainer.timeout_minutes=5"),
        *("data.seq_length=16", "data.micro_batch_size=2", "data.global_batch_size=8"),
        "on_policy.max_new_tokens=2",  # for `log.samples`, which would else take a quarter of the time
        *(case.text.keys if case.text else ()),
        *(f"teachers.{name}.path={folder / name}" for name in case.others),
        *case.overrides.split(),
        *more,
    ]
    return [re.sub(r"^teacher\.", "teachers.a.", key) for key in keys] if case.others else keys


def _train(case: Case, folder: Path, overrides: Sequence[str], train: Train) -> tuple[TrainingPlan, _Trace]:
    arguments = arguments_for(case, folder, overrides)
    if PACK in arguments:  # a step must be whole epochs for its mean to be that of the rows
        sequences = len(training_data(planned(arguments, case.ranks)).train.by_id)
        arguments.append(f"data.global_batch_size={4 * sequences}")
    jobs = [[]] if case.resumed_with is None else [["trainer.max_steps=2"], case.resumed_with.split()]
    for more in jobs:
        train_quietly(plan := planned([*arguments, *more], case.ranks), case.ranks, train)
    run = RunFolder(folder / "run")
    first, *later = map(json.loads, run.metrics.read_text().splitlines())
    weights = dict(load(run.hf).named_parameters()) | _saved_projections(run.checkpoint(case.steps))
    weights |= load_file(run.adapter / "adapter_model.safetensors") if plan.config.student.lora.rank else {}
    return plan, _Trace([first, *(row for row in later if row["split"] == "train")], weights)


@torch.no_grad()
def _errors(result: _Trace, exact: _Trace, before: dict[str, Tensor], norm: float) -> tuple[dict[str, float], ...]:
    """Of the metrics, and of the weights."""
    metrics = {
        f"{name} at step {step}": abs(row.get(name, math.inf) - value) / (abs(value) or 1)
        for step, (row, exact_row) in enumerate(zip(result.rows, exact.rows, strict=True))
        for name, value in exact_row.items()
        if not (norm == 2 and "top1" in name)  # rounding breaks a tie either way
    }
    size = functools.partial(torch.linalg.vector_norm, ord=norm)
    weights = {
        name: (size(result.weights[name] - weight) / size(weight - before[name]).clamp(min=1e-3)).item()
        for name, weight in exact.weights.items()
    }
    return metrics, weights


def planned(arguments: list[str], ranks: int) -> TrainingPlan:
    (request,) = read_command_line(arguments, "selftest", "", RunConfig)
    problems = list(checks.run_problems(request.config, ranks))
    checks.refuse_mistakes(request.config, request.mistakes, problems)
    return plan_training(request.config, problems)


def _samples(plan: TrainingPlan, rows: list[LabeledRow]) -> list[list[LabeledRow]]:
    """The rows at each position of the run's data. Each row also gets the id of its `sample`."""
    config, order, samples = plan.config, training_data(plan).train, []
    for sample in map(order.sample_id, range((config.trainer.max_steps or 0) * config.data.global_batch_size)):
        samples.append([rows[int(re.findall(r"\d+", place)[-1]) - 1] for place in order.by_id.places(sample)])
        for row in samples[-1]:
            row["sample"] = sample
    return samples


def _saved_projections(checkpoint: Path) -> dict[str, Tensor]:
    tensors, _ = read_chunked(CheckpointFiles.of(checkpoint / "weights"))
    return {
        f"projection {key.split('.')[-2]}": tensor.unstack(0)[()].load()
        for key, tensor in tensors.items()
        if "kd_projections" in key and not key.startswith("optimizer.")
    }
