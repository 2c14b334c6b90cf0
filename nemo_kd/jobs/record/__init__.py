"""Storing a teacher's predictions for all of some data."""

import json
import logging
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.schema import RunConfig
from nemo_kd.data import PreparedData
from nemo_kd.data.recording import MANIFEST, TOKENIZER, Recording
from nemo_kd.data.tokenizer import copy_tokenizer
from nemo_kd.errors import Problem, UserError, collecting, refuse
from nemo_kd.files.atomic import clear_partial_files, write_text
from nemo_kd.files.owned import incoming, is_empty
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import restrict
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.inputs import Inputs, checked_data, files_for_ranks, prepare, stop_tokens, text_mode, tokenize
from nemo_kd.planning.plan import Plan, Planner, recorded_teacher_problems
from nemo_kd.processes.ranks import Ranks

log = logging.getLogger(__name__)


def plan_recording(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    """A student has a say only in the tokenizer and the length, which are then those that training will have."""
    planner, begun = Planner(config, problems), None
    teacher, student = planner.open("teacher", config.teacher.backend), planner.open("student", "auto")
    with collecting(planner.problems, "teacher.logits"):
        begun = _begun(config)
    with collecting(planner.problems):
        config.objective()  # as `train` will, which may be given the same keys
    planner.fit(
        teacher=teacher.architecture if teacher else None,
        student=student.architecture if student else None,
        leader="teacher",
        begun_at=(begun.seq_length or USUAL_LENGTH) if begun else None,
    )
    return planner.finish(student if config.student.path else teacher, teacher)


def record(plan: Plan, ranks: Ranks) -> None:
    config, data = plan.config, _data(plan)
    log.info("%s", data.summary())
    wanted = _describe(plan, data)
    if config.dry_run:
        print(f"{wanted.samples:,} sequences would go to {wanted.folder}. Nothing was recorded.")
        return
    mode = text_mode(config, data, wanted.folder)
    recording = _begin(wanted, plan, mode)
    if missing := recording.missing_shards():
        ranks.warm_up()
        work = ("nemo_kd.jobs.record.rank:record", _inputs(plan, data), recording, missing, mode)
        with tqdm(desc="Recording", total=len(missing), unit="file", mininterval=5) as bar:
            run_job(ranks, *work, anew=partial(_anew, config), on_message=bar.update)
    size = sum(file.stat().st_size for file in recording.folder.glob("shard_*"))
    print(f"{recording.folder} holds all {recording.samples:,} sequences, in {size / 1e6:,.1f} MB.")


def _begun(config: RunConfig) -> Recording | None:
    folder = user_path(config.teacher.logits or "")
    return Recording.open(folder) if (folder / MANIFEST).exists() else None


def _data(plan: Plan) -> PreparedData:
    begun = _begun(plan.config)
    return checked_data(plan, tokenize(plan, begun.split(plan.config.data) if begun else None))


def _inputs(plan: Plan, data: PreparedData) -> Inputs:
    return prepare(plan, data, files_for_ranks(plan.student, plan.config, with_weights=False))


def _anew(config: RunConfig) -> Inputs:
    plan = plan_recording(config)
    return _inputs(plan, _data(plan))


def _describe(plan: Plan, data: PreparedData) -> Recording:
    config = plan.config
    return Recording(
        folder=user_path(config.teacher.logits or "").absolute(),
        kind=config.record.kind,
        k=min(config.record.k, plan.vocab_size) if config.record.kind == "top_k" else config.record.k,
        temperature=config.loss.temperature,
        vocab_size=plan.vocab_size,
        samples=len(data.sequences),
        shard_size=config.record.shard_size,
        seed=config.seed,
        seq_length=config.data.seq_length,
        stop_tokens=list(stop_tokens(plan, data)),
        data=data.fingerprint,
        teacher=plan.teacher.identity.fingerprint if plan.teacher else "",
    )


def _begin(wanted: Recording, plan: Plan, mode: int) -> Recording:
    folder = wanted.folder
    if not (folder / MANIFEST).exists():
        with incoming(folder) as new:
            if not is_empty(folder):
                raise UserError(f"teacher.logits={folder} exists, and is no recording. Choose another folder.")
            if plan.teacher_tokenizer:
                copy_tokenizer(plan.teacher_tokenizer, new.folder / TOKENIZER)
            write_text(new.folder / MANIFEST, json.dumps(wanted.manifest, indent=2) + "\n")
    found = Recording.open(folder)
    clear_partial_files(folder, older_than_seconds=600)  # a newer one may be another job's
    if changes := wanted.changes_from(found):
        raise UserError(f"teacher.logits={folder} was begun with another {', '.join(changes)}. Choose another folder.")
    refuse(recorded_teacher_problems(found, plan.teacher, plan.config))
    for shard in folder.glob("shard_*.safetensors"):
        restrict(shard, mode)
    return found
