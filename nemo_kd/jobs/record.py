"""Storing a teacher's predictions for all of some data."""

import json
import logging

from tqdm import tqdm

from nemo_kd.data.recording import MANIFEST, TOKENIZER, Recording
from nemo_kd.data.tokenizer import copy_tokenizer
from nemo_kd.errors import UserError, refuse
from nemo_kd.files.atomic import clear_partial_files, write_text
from nemo_kd.files.owned import incoming, is_empty
from nemo_kd.files.paths import user_path
from nemo_kd.files.privacy import restrict
from nemo_kd.jobs.starting import ranks_for, run_job
from nemo_kd.planning.planner import recorded_teacher_problems
from nemo_kd.planning.spec import RunSpec
from nemo_kd.processes.placement import Placement
from nemo_kd.processes.team import Team

log = logging.getLogger(__name__)


def record(spec: RunSpec, placement: Placement, team: Team | None) -> None:
    log.info("%s", spec.data.summary())
    wanted = _describe(spec)
    if spec.config.dry_run:
        print(f"{wanted.samples:,} sequences would go to {wanted.folder}. Nothing was recorded.")
        return

    recording = _begin(wanted, spec)
    if missing := recording.missing_shards():
        ranks = ranks_for(spec, placement, team)
        with tqdm(desc="Recording", total=len(missing), unit="file", mininterval=5) as bar:
            run_job(ranks, spec, recording, missing, on_message=bar.update)
    size = sum(file.stat().st_size for file in recording.folder.glob("shard_*"))
    print(f"{recording.folder} holds all {recording.samples:,} sequences, in {size / 1e6:,.1f} MB.")


def _describe(spec: RunSpec) -> Recording:
    config, data = spec.config, spec.data
    return Recording(
        folder=user_path(config.teacher.logits or "").absolute(),
        kind=config.record.kind,
        k=min(config.record.k, spec.vocab_size) if config.record.kind == "top_k" else config.record.k,
        temperature=config.loss.temperature,
        vocab_size=spec.vocab_size,
        samples=len(data.sequences),
        shard_size=config.record.shard_size,
        seed=config.seed,
        seq_length=config.data.seq_length,
        stop_tokens=list(spec.stop_tokens),
        data=data.fingerprint,
        teacher=spec.teacher_source.identity.fingerprint if spec.teacher_source else "",
    )


def _begin(wanted: Recording, spec: RunSpec) -> Recording:
    folder = wanted.folder
    if not (folder / MANIFEST).exists():
        with incoming(folder) as new:
            if not is_empty(folder):
                raise UserError(f"teacher.logits={folder} exists, and is no recording. Choose another folder.")
            if spec.teacher_tokenizer:
                copy_tokenizer(spec.teacher_tokenizer, new.folder / TOKENIZER)
            write_text(new.folder / MANIFEST, json.dumps(wanted.manifest, indent=2) + "\n")
    found = Recording.open(folder)
    clear_partial_files(folder, older_than_seconds=600)  # a newer one may be another job's
    if changes := wanted.changes_from(found):
        raise UserError(f"teacher.logits={folder} was begun with another {', '.join(changes)}. Choose another folder.")
    refuse(recorded_teacher_problems(found, spec.teacher_source, spec.config))
    for shard in folder.glob("shard_*.safetensors"):
        restrict(shard, spec.mode)
    return found
