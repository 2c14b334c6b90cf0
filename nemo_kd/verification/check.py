"""One case: `train` as a user would run it, and its outputs beside the reference's.

Gradients are read from the exported weights. With a huge epsilon, one step of Adam moves each weight by a fixed
multiple of its gradient, so the check covers the reduction, the optimizer and the checkpoint, and needs no hook.
"""

import contextlib
import functools
import io
import json
import math
import shutil
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from nemo_kd.checkpoints.storage.chunked import read_chunked
from nemo_kd.checkpoints.storage.stored import Files
from nemo_kd.config.command_line import read_command_line
from nemo_kd.config.schema import RunConfig
from nemo_kd.jobs.train import supervise
from nemo_kd.losses.pairs import PairLoss
from nemo_kd.planning import checks
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.placement import Placement
from nemo_kd.runs.folder import RunFolder
from nemo_kd.verification import reference, texts
from nemo_kd.verification.answers import answered_rows
from nemo_kd.verification.cases import STUDENT, TEACHER, Case, Text
from nemo_kd.verification.inputs import Row, write_model, write_rows
from nemo_kd.verification.own_tokens import OwnTokens

Train = Callable[[RunSpec, Placement], object]
TOLERANCE = 1e-4
ROUNDING_MARGIN = 2
"""In bf16, an error may be this many times that of `transformers` in bf16 on the same case."""

_GRADIENT_STEP = "optim.lr=16e6 optim.eps=1e6 optim.weight_decay=0 optim.clip_grad=0"
_BF16_GRADIENT_STEP = f"{_GRADIENT_STEP} optim.lr=1024e6"  # so large that rounding the old weight hides nothing
# An epsilon below the gradients' rounding error would blow that error up to a full step, and a high rate
# would grow it from step to step.
_ADAMW = "optim.lr=0.003 optim.eps=1e-3"


@dataclass(frozen=True)
class Outcome:
    """Relative errors, by name. A tensor's is relative to the change that it should make."""

    metrics: dict[str, float]
    weights: dict[str, float]
    allowed: dict[str, float] = field(default_factory=dict)  # where that is not `TOLERANCE`

    def wrong(self) -> dict[str, tuple[float, float]]:
        """Each error that is too large, with its limit."""
        errors = {
            name: (error, self.allowed.get(name, TOLERANCE)) for name, error in (self.metrics | self.weights).items()
        }
        return {name: (error, limit) for name, (error, limit) in errors.items() if not error <= limit}


class _Result(NamedTuple):
    rows: list[dict[str, float]]  # the first validation's, then each step's
    weights: dict[str, Tensor]


def check(case: Case, folder: Path, overrides: Sequence[str] = (), train: Train = supervise) -> Outcome:
    """Another way to `train` must leave its metrics, its last checkpoint and `hf/` as the command does."""
    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if case.bf16 else torch.float32
    own = OwnTokens(case.text) if case.text else None
    rows, held_out = _write_inputs(case, own, folder, dtype)
    spec, ours = _train(case, folder, overrides, train)

    projections = [weight.to(dtype) for weight in _first_projections(spec)]
    before = reference.Reference(spec.config, projections).weights()

    def in_transformers(dtype: torch.dtype) -> _Result:
        run = reference.Reference(spec.config, projections, dtype, own)
        with torch.no_grad():
            validation = {f"val_{name}": term.item() for name, term in run.terms(held_out).items()}
        if not run.pairs:
            del validation["val_kd_hidden"]
        return _Result([validation, *run.train(rows, functools.partial(answered_rows, spec, own, rows))], run.weights())

    exact = in_transformers(torch.float64)
    if not case.bf16:
        return _errors(ours, exact, before, torch.inf)
    # Rounding moves single entries a lot, and averages out over a tensor, while a wrong gradient doesn't.
    outcome, rounding = (_errors(result, exact, before, 2) for result in (ours, in_transformers(dtype)))
    typical, of_metrics = statistics.median(rounding.weights.values()), max(rounding.metrics.values())
    allowed = {name: max(error, typical) for name, error in rounding.weights.items()}
    allowed |= dict.fromkeys(outcome.metrics, max(of_metrics, torch.finfo(dtype).eps / 2))
    allowed = {name: ROUNDING_MARGIN * error for name, error in allowed.items()}
    if case.resumed_with is not None:
        # Lost master weights would pass for rounding. Beside a run without a break, which rounds alike, they show.
        shutil.rmtree(folder / "run")
        _, unbroken = _train(replace(case, resumed_with=None), folder, overrides, train)
        drift = _errors(ours._replace(rows=[]), unbroken._replace(rows=[]), before, 2).weights
        drift = {f"{name}, beside an unbroken run,": error for name, error in drift.items()}
        outcome, allowed = (
            replace(outcome, weights=outcome.weights | drift),
            allowed | dict.fromkeys(drift, typical / 4),
        )
    return replace(outcome, allowed=allowed)


def _write_inputs(case: Case, own: OwnTokens | None, folder: Path, dtype: torch.dtype) -> tuple[list[Row], list[Row]]:
    """Returns the training and the validation rows."""
    for role, usual, seed in (("student", STUDENT, 3), ("teacher", TEACHER, 4)):
        tokenizer = own and getattr(own, role).tokenizer
        sizes = {"vocab_size": len(tokenizer) + seed, "max_position_embeddings": 256} if tokenizer else {}
        write_model(folder / role, usual | sizes | getattr(case, role), seed, dtype, tokenizer)
    train, val = folder / "train.jsonl", folder / "val.jsonl"
    if own:
        return own.write_rows(train, texts.TRAINING), own.write_rows(val, texts.HELD_OUT)
    return write_rows(train, [16, 3, 9, 16, 5, 12, 2, 7], seed=1), write_rows(val, [16, 4, 11, 6, 9], seed=2)


def _keys_for(text: Text) -> list[str]:
    keys = ["data.seq_length=64", f"teacher.cross_tokenizer={text.student != text.teacher}"]
    keys += [f"teacher.system_prompt={texts.SYSTEM_PROMPT}"] * text.private
    return [*keys, "on_policy.max_new_tokens=9"]


def _train(case: Case, folder: Path, overrides: Sequence[str], train: Train) -> tuple[RunSpec, _Result]:
    arguments = [
        *(f"student.path={folder / 'student'}", f"teacher.path={folder / 'teacher'}"),
        *(f"data.path={folder / 'train.jsonl'}", f"data.val_path={folder / 'val.jsonl'}"),
        *(f"out_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}"),
        *(f"trainer.max_steps={case.steps}", f"trainer.precision={'bf16' if case.bf16 else 'fp32'}"),
        *(_ADAMW if case.steps > 1 else _BF16_GRADIENT_STEP if case.bf16 else _GRADIENT_STEP).split(),
        *("optim.schedule=constant", "optim.warmup_steps=0", "log.tensorboard=false", "trainer.timeout_minutes=5"),
        *("data.seq_length=16", "data.micro_batch_size=2", "data.global_batch_size=8"),
        *(_keys_for(case.text) if case.text else ()),
        *case.overrides.split(),
        *overrides,
    ]
    spec = _spec(arguments, case.ranks)
    if spec.config.data.pack:  # a step must be whole epochs for its mean to be that of the rows
        arguments.append(f"data.global_batch_size={4 * len(spec.data.train.by_id)}")
    jobs = [[]] if case.resumed_with is None else [["trainer.max_steps=2"], case.resumed_with.split()]
    for more in jobs:
        spec = _spec([*arguments, *more], case.ranks)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            train(spec, Placement.alone(case.ranks))
    run = RunFolder(folder / "run")
    first, *later = map(json.loads, run.metrics.read_text().splitlines())
    weights = dict(reference.load(run.hf).named_parameters()) | _saved_projections(run.checkpoint(case.steps))
    weights |= load_file(run.adapter / "adapter_model.safetensors") if spec.config.student.lora.rank else {}
    return spec, _Result([first, *(row for row in later if row["split"] == "train")], weights)


@torch.no_grad()
def _errors(result: _Result, exact: _Result, before: dict[str, Tensor], norm: float) -> Outcome:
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
    return Outcome(metrics, weights)


def _spec(arguments: list[str], ranks: int) -> RunSpec:
    (request,) = read_command_line(arguments, "selftest", "", RunConfig)
    return checks.check("train", request.config, request.mistakes, list(checks.run_problems(request.config, ranks)))


def _first_projections(spec: RunSpec) -> list[Tensor]:
    widths = (spec.student.hidden_size, (spec.teacher or spec.student).hidden_size)
    loss = PairLoss(spec.objective.pairs, *widths, shared=spec.objective.shared_projection, seed=spec.config.seed)
    return list(loss.parameters())


def _saved_projections(checkpoint: Path) -> dict[str, Tensor]:
    tensors, _ = read_chunked(Files.of(checkpoint / "weights"))
    return {
        f"projection {key.split('.')[-2]}": tensor.unstack(0)[()].load()
        for key, tensor in tensors.items()
        if "kd_projections" in key and not key.startswith("optimizer.")
    }
