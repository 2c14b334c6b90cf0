"""Opening a job's teachers: a model from its headers, a recording, or a server."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from nemo_kd.backends import has_fingerprint, open_for
from nemo_kd.checkpoints import Model
from nemo_kd.checkpoints.migrate import STAMP_HINT, is_stamp
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import KEY_VARIABLE, TeacherConfig
from nemo_kd.data.recording import Recording
from nemo_kd.data.tokenizer import tokenizer_folder
from nemo_kd.errors import Problem, ServerError, UserError, collecting, invalid
from nemo_kd.served.client import client_for, key_variable, model_card
from nemo_kd.served.protocols import Completions, protocol_for


@dataclass(frozen=True, kw_only=True)
class OpenTeacher:
    """At most one of the first three teaches."""

    model: Model | None = None
    recording: Recording | None = None
    api: Completions | None = None
    tokenizer_dir: Path | None = None
    source: Model | None = None  # what `teacher.path` names, which beside a recording can only give a student


def open_teacher(
    name: str, config: RunConfig, problems: list[Problem], if_needed: list[Problem], *, records: bool, is_patient: bool
) -> OpenTeacher:
    """The problems of a model that a recording stands in for go to `if_needed`. A job that `records` has none yet."""
    keys, model = config.teacher, None
    logits = None if records and (keys.path or keys.url) else keys.logits
    with collecting(if_needed if logits else problems, "teacher.path"):
        model = open_for(keys.backend, keys.path, keys.tokenizer, config.cache) if keys.path else None
    with collecting(problems, "teacher.logits"):
        if logits:
            recording = Recording.open(Path(logits))
            problems += [*recording.problems(config), *recorded_teacher_problems(recording, model, config)]
            return OpenTeacher(recording=recording, tokenizer_dir=recording.tokenizer_dir, source=model)
    with collecting(problems, "teacher.url"):
        if keys.url and not logits:
            folder = tokenizer_folder(keys.tokenizer, config.cache) if keys.tokenizer else None
            return OpenTeacher(api=_connected(name, keys, is_patient), tokenizer_dir=folder)
    return OpenTeacher(
        model=None if logits else model, tokenizer_dir=model.tokenizer_dir if model else None, source=model
    )


def _connected(name: str, keys: TeacherConfig, is_patient: bool) -> Completions:
    try:
        return protocol_for(client := client_for(keys, name), model_card(client, keys.model, is_patient=is_patient))
    except ServerError as error:
        raise UserError(str(error)) from None


def key_problems(teachers: Mapping[str, RunConfig]) -> Iterator[str]:
    """One server's key must not reach another."""
    sharing = (own.teacher.url for name, own in teachers.items() if key_variable(name) == KEY_VARIABLE)
    if os.environ.get(KEY_VARIABLE) and len({urlsplit(url)[:2] for url in sharing if url}) > 1:
        yield f"{KEY_VARIABLE} would go to several servers. Give each teacher its own, in {KEY_VARIABLE}_NAME."


def recorded_teacher_problems(recording: Recording, teacher: Model | None, config: RunConfig) -> Iterator[Problem]:
    by_stamp = is_stamp(recording.teacher)
    if (
        teacher
        and not has_fingerprint(teacher, recording.teacher, config.cache)
        and not (by_stamp and config.resume.allow_changes)
    ):
        way_out = STAMP_HINT if by_stamp else "Name the teacher that it was made with, or another folder."
        reason = f"was not recorded from teacher.path={config.teacher.path} as it is now."
        yield invalid("teacher.logits", recording.folder, f"{reason} {way_out}")
