"""Storing a teacher's predictions for all of some data."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool

import numpy as np
from tqdm import tqdm

from nemo_kd.architecture.description import with_no_layers
from nemo_kd.checkpoints.model import Identity, Model
from nemo_kd.config.data import USUAL_LENGTH
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import naming_teacher
from nemo_kd.data import PreparedData, count_tokens
from nemo_kd.data.recording import MANIFEST, TOKENIZER, Recording
from nemo_kd.data.tokenizer import copy_tokenizer
from nemo_kd.errors import Problem, ServerError, UserError, collecting, missing, refuse
from nemo_kd.files.atomic import clear_partial_files, write_text
from nemo_kd.files.owned import incoming, is_empty
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import restrict
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.inputs import Inputs, checked_data, files_for_ranks, prepare, stop_tokens, text_mode, tokenize
from nemo_kd.planning.plan import Plan, Planner
from nemo_kd.planning.teachers import recorded_teacher_problems
from nemo_kd.processes.ranks import Ranks
from nemo_kd.served.client import CONNECTIONS
from nemo_kd.served.server import is_same_model

log = logging.getLogger(__name__)


def plan_recording(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    """A student has a say only in the tokenizer and the length, which are then those that training will have."""
    planner, begun = Planner(config, problems), None
    planner.open_teachers(records=True)
    student = planner.open_student("auto")
    with collecting(planner.problems, "teacher.logits"):
        begun = _begun(config)
    with collecting(planner.problems):
        config.objective()  # as `train` will, which may be given the same keys
    begun_at = (begun.seq_length or USUAL_LENGTH) if begun else None
    planner.fit(student.architecture if student else None, leader="teacher", begun_at=begun_at)
    return planner.finish(student if config.student.path else _in_the_students_place(planner))


def _in_the_students_place(planner: Planner) -> Model | None:
    """A teacher with the student's vocabulary. Of a served one, only the tokenizer is here."""
    configs = planner.config.by_teacher
    teachers = [each for name, each in planner.teachers.items() if not configs[name].teacher.cross_tokenizer]
    if model := next((each.model for each in teachers if each.model), None):
        return model
    if tokenizer := next((each.tokenizer_dir for each in teachers if each.tokenizer_dir), None):
        shape = with_no_layers(hidden_size=1, vocab_size=count_tokens(tokenizer), max_positions=1)
        return Model(architecture=shape, tensors={}, tokenizer_dir=tokenizer, identity=Identity(""))
    if not planner.problems:
        planner.problems.append(missing("student.path", "Name it or teacher.tokenizer, to tokenize the data with."))
    return None


def record(plan: Plan, ranks: Ranks) -> None:
    data = _data(plan)
    log.info("%s", data.summary())
    for name, own in plan.by_teacher.items():
        if own.config.teacher.logits and not own.recording:
            with naming_teacher(name):
                _record(plan, name, data, ranks)


def _record(whole: Plan, name: str, data: PreparedData, ranks: Ranks) -> None:
    """Of the other teachers' sequences, this one's recording holds nothing."""
    plan = whole.by_teacher[name]
    wanted = _describe(plan, data, stop_tokens(whole, data))
    if plan.config.dry_run:
        print(f"{wanted.samples:,} sequences would go to {wanted.folder}. Nothing was recorded.")
        return
    mode = text_mode(whole.config, data, wanted.folder)
    recording = _begin(wanted, plan, mode)
    if shards := recording.missing_shards():
        with tqdm(desc="Recording", total=len(shards), unit="file", mininterval=5) as bar:
            if plan.server:
                _ask_the_server(plan, name, data, recording, mode, bar.update)
            else:
                ranks.warm_up()
                work = ("nemo_kd.jobs.record.rank:record", _inputs(plan, name, data), name, recording, shards, mode)
                run_job(ranks, *work, anew=partial(_anew, whole.config, name), on_message=bar.update)
    size = sum(file.stat().st_size for file in recording.folder.glob("shard_*"))
    print(f"{recording.folder} holds all {recording.samples:,} sequences, in {size / 1e6:,.1f} MB.")


def _ask_the_server(
    plan: Plan, name: str, data: PreparedData, recording: Recording, mode: int, on_shard: Callable[[], object]
) -> None:
    def predictions(number: int) -> tuple[np.ndarray, np.ndarray]:
        assert plan.server
        return plan.server.predictions(data.sequences[number], data.sides.get(name), data.frames(number))

    with ThreadPool(CONNECTIONS) as threads:
        for shard in recording.missing_shards():
            own = (number for number in recording.numbers_in(shard) if data.teacher_of(number) == name)
            numbers = [number for number in own if number not in plan.config.data.skip_sequences]
            try:
                found = dict(zip(numbers, threads.imap(predictions, numbers), strict=True))
            except ServerError as error:
                raise ServerError(f"{error}\nThe whole files are kept. Run the same command to go on.") from None
            recording.write_shard(shard, found, mode)
            on_shard()


def _begun(config: RunConfig) -> Recording | None:
    folders = (user_path(own.teacher.logits) for own in config.by_teacher.values() if own.teacher.logits)
    return next((Recording.open(folder) for folder in folders if (folder / MANIFEST).exists()), None)


def _data(plan: Plan) -> PreparedData:
    begun = _begun(plan.config)
    return checked_data(plan, tokenize(plan, begun.split(plan.config.data) if begun else None))


def _inputs(plan: Plan, name: str, data: PreparedData) -> Inputs:
    return prepare(plan, data.seen_by(name), files_for_ranks(plan.student, plan.config, with_weights=False))


def _anew(config: RunConfig, name: str) -> Inputs:
    plan = plan_recording(config)
    return _inputs(plan.by_teacher[name], name, _data(plan))


def _describe(plan: Plan, data: PreparedData, stops: Sequence[int]) -> Recording:
    config = plan.config
    kind, k = ("top_k", plan.server.k) if plan.server else (config.record.kind, config.record.k)
    return Recording(
        folder=user_path(config.teacher.logits or "").absolute(),
        kind=kind,
        k=min(k, plan.vocab_size) if kind == "top_k" else k,
        temperature=config.loss.temperature,
        vocab_size=plan.vocab_size,
        samples=len(data.sequences),
        shard_size=config.record.shard_size,
        seed=config.seed,
        seq_length=config.data.seq_length,
        stop_tokens=list(stops),
        data=data.fingerprint,
        teacher=plan.teacher_fingerprint or "",
        real_quant_cfg=config.teacher.real_quant_cfg,
        signature=plan.server.signature if plan.server else None,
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
    if wanted.signature and not (found.signature and is_same_model(found.signature, wanted.signature)):
        raise UserError(f"teacher.logits={folder} was begun with another model than teacher.url serves now.")
    refuse(recorded_teacher_problems(found, plan.teacher, plan.config))
    for shard in folder.glob("shard_*.safetensors"):
        restrict(shard, mode)
    return found
