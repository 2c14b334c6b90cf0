"""Having a model answer a file of prompts, or one prompt."""

import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemo_kd.config.schema import RunConfig
from nemo_kd.data.answered import with_kept_columns
from nemo_kd.data.notices import plural
from nemo_kd.data.prompts import Questions, question_sources
from nemo_kd.errors import UserError
from nemo_kd.files.privacy import OWNER, allowed_mode
from nemo_kd.files.text import visible
from nemo_kd.jobs.generate.answerer import Answerer
from nemo_kd.jobs.generate.journal import AnswerFile, Saved
from nemo_kd.runs import migrate

log = logging.getLogger(__name__)
_MANY_CUT_OFF = 0.1
_COLUMNS = "set of columns"


def answer_rows(answerer: Answerer, out: Path) -> None:
    config, sources = answerer.config, question_sources(answerer.config.data)
    if out.exists() and any(out.samefile(path) for source in sources for path in source.paths):
        raise UserError(f"--out {out} is also read as data.path. Choose a file that is not among the prompts.")
    mode = allowed_mode([path for source in sources for path in source.paths], out)
    with AnswerFile.locked(out, OWNER if config.teacher.system_prompt else mode) as file:
        earlier = file.earlier_settings()
        data = config.data.accepting_all_losses() if earlier else config.data  # a job that has begun can be finished
        questions = answerer.questions(data.as_in_0_1() if migrate.is_first_journal(earlier) else data, sources)
        file.begin(_settings(answerer, questions, earlier))
        total = len(questions.prompts)
        rows = plural(total + questions.corpus.manifest.empty_rows, "row")
        if file.finished:
            print(f"{out} is finished already, with {rows}. Nothing was generated.")
            return
        if file.count:
            log.info("Going on after %s of %s.", f"{file.count:,}", plural(total, "prompt"))
        if file.count < total:
            with _progress("Answering", total, initial=file.count) as bar:

                def save(answers: list[Saved]) -> None:
                    file.add(answers)
                    bar.update(len(answers))

                answerer.answer(questions, file.count, save)
        sums, refusals = Counter[str](), list[str]()
        file.finish(_rows(answerer, questions, file, sums, refusals))
    if sums["with_ids"]:
        log.info(
            "Beside `messages`, %s got `input_ids` and `labels`, which a student with this tokenizer reads instead. "
            "As text, the answer would not be trained on exactly as it was written.",
            plural(sums["with_ids"], "row"),
        )
    if refusals:
        log.warning(
            "The API refused %s, kept with no answer. The first is %s.", plural(len(refusals), "row"), refusals[0]
        )
    replaced = questions.notes["replaced"]
    length, cut = (sums[name] / max(total - len(refusals), 1) for name in ("tokens", "cut"))
    print(
        f"{out} has {rows}"
        + (f", with {plural(replaced, 'earlier answer')} replaced" if replaced else "")
        + f". The mean answer has {length:,.1f} tokens, and {cut:.1%} were cut off."
        + (f" {_way_out(config, sums['at_the_most'] >= sums['cut'] / 2)}" if cut > _MANY_CUT_OFF else "")
    )


def answer_prompt(answerer: Answerer, text: str) -> None:
    config, answers = answerer.config, list[Saved]()
    with tempfile.TemporaryDirectory() as folder:
        answerer.answer(questions := answerer.one_question(text, Path(folder)), 0, answers.extend)
        (saved,), (question,) = answers, questions
    print(visible(answerer.text(questions, saved)))
    if saved[1]:
        tokens = answerer.written(questions, question, saved).tokens
        way_out = _way_out(config, tokens == config.on_policy.max_new_tokens)
        log.warning("The answer was cut off after %s. %s", plural(tokens, "token"), way_out)


def _settings(answerer: Answerer, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
    """All that decides the answers."""
    config = answerer.config
    settings = answerer.settings(questions, earlier) | {
        "input": questions.fingerprint,
        **{f"on_policy.{key}": getattr(config.on_policy, key) for key in ("max_new_tokens", "temperature", "top_p")},
        "seed": config.seed,
    }
    if not migrate.is_first_journal(earlier):
        settings[migrate.READING] = 2
    if not earlier or _COLUMNS in earlier:
        settings[_COLUMNS] = questions.columns_fingerprint
    return settings


def _rows(
    answerer: Answerer, questions: Questions, file: AnswerFile, sums: Counter[str], refusals: list[str]
) -> Iterator[dict[str, Any]]:
    pairs = enumerate(zip(questions, file.answers(), strict=True))
    answered = iter(_progress("Writing", len(questions.prompts), iterable=pairs, delay=5))
    for has_prompt, kept in questions.kept_columns():
        if not has_prompt:
            yield with_kept_columns({"messages": []}, kept)
            continue
        number, (question, saved) = next(answered)
        (row, tokens, refusal), truncated = answerer.written(questions, question, saved), saved[1]
        refusals += [f"{questions.corpus.place(number)}: {refusal}"] if refusal else []
        sums.update(tokens=tokens, cut=int(truncated), with_ids=int("messages" in row and "input_ids" in row))
        sums["at_the_most"] += truncated and tokens == answerer.config.on_policy.max_new_tokens
        yield with_kept_columns(row, kept)


def _progress(name: str, total: int, **options: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 5
    return tqdm(desc=name, total=total, unit="row", mininterval=seconds, miniters=1, **options)


def _way_out(config: RunConfig, at_max_new_tokens: bool) -> str:
    if at_max_new_tokens or config.teacher.url:
        return "For whole answers, raise --max-new-tokens."
    return "For whole answers, shorten the prompt or raise data.seq_length, which limits prompt and answer together."
