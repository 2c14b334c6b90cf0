"""Having a model answer a file of prompts, or one prompt."""

import logging
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nemo_kd.backends import ModelFiles, has_fingerprint
from nemo_kd.config.schema import RunConfig
from nemo_kd.data.answered import answer_text, answered_row, with_kept_columns
from nemo_kd.data.notices import plural
from nemo_kd.data.prompts import Prompts, Questions, one_question, question_sources, read_questions
from nemo_kd.errors import Problem, UserError, refuse
from nemo_kd.files.privacy import OWNER, allowed_mode
from nemo_kd.files.text import visible
from nemo_kd.jobs.generate.journal import AnswerFile, Saved
from nemo_kd.jobs.starting import run_job
from nemo_kd.planning.devices import run_dtype
from nemo_kd.planning.inputs import files_for_ranks, stop_tokens
from nemo_kd.planning.plan import Plan, Planner
from nemo_kd.processes.ranks import Ranks
from nemo_kd.runs import migrate

log = logging.getLogger(__name__)
_MANY_CUT_OFF = 0.1
_COLUMNS = "set of columns"


def plan_generating(config: RunConfig, problems: Sequence[Problem] = ()) -> Plan:
    """The model is `student.path`, and as it generates a teacher's answers, `teacher.backend` chooses its backend."""
    planner = Planner(config, problems)
    model = planner.open("student", config.teacher.backend)
    planner.fit(student=model.architecture if model else None, length_is_a_limit=True)
    return planner.finish(model, None)


def answer_rows(plan: Plan, ranks: Ranks, out: Path) -> None:
    config, sources = plan.config, question_sources(plan.config.data)
    if out.exists() and any(out.samefile(path) for source in sources for path in source.paths):
        raise UserError(f"--out {out} is also read as data.path. Choose a file that is not among the prompts.")
    mode = allowed_mode([path for source in sources for path in source.paths], out)
    with AnswerFile.locked(out, OWNER if config.teacher.system_prompt else mode) as file:
        earlier = file.earlier_settings()
        data = config.data.accepting_all_losses() if earlier else config.data  # a job that has begun can be finished
        data = data.as_in_0_1() if migrate.is_first_journal(earlier) else data
        tokenizer = plan.student.tokenizer_dir
        questions = read_questions(data, sources, tokenizer, config.cache, config.teacher.system_prompt)
        refuse(questions.problems(config.data.seq_length, plan.vocab_size))
        settings = _settings(plan, questions, earlier)
        file.begin(settings)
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

                _answer(plan, ranks, questions.prompts, settings["model"][1], file.count, save)
        sums = Counter[str]()
        file.finish(_rows(plan, questions, file, sums, data.reads_as_0_1))
    if sums["with_ids"]:
        log.info(
            "Beside `messages`, %s got `input_ids` and `labels`, which a student with this tokenizer reads instead. "
            "As text, the answer would not be trained on exactly as it was written.",
            plural(sums["with_ids"], "row"),
        )
    replaced = questions.notes["replaced"]
    print(
        f"{out} has {rows}"
        + (f", with {plural(replaced, 'earlier answer')} replaced" if replaced else "")
        + f". The mean answer has {sums['tokens'] / total:,.1f} tokens, and {sums['cut'] / total:.1%} were cut off."
        + (f" {_way_out(sums['at_the_most'] >= sums['cut'] / 2)}" if sums["cut"] > _MANY_CUT_OFF * total else "")
    )


def answer_prompt(plan: Plan, ranks: Ranks, text: str) -> None:
    config, answers = plan.config, list[Saved]()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, rules = plan.student.tokenizer_dir, config.teacher.system_prompt
        questions = one_question(config.data, text, tokenizer, config.cache, Path(folder), rules)
        refuse(questions.problems(config.data.seq_length, plan.vocab_size))
        _answer(plan, ranks, questions.prompts, _stop_tokens(plan, questions), 0, answers.extend)
    ((tokens, truncated),) = answers
    assert questions.encoder
    print(visible(answer_text(questions.encoder, tokens, truncated)))
    if truncated:
        way_out = _way_out(len(tokens) == config.on_policy.max_new_tokens)
        log.warning("The answer was cut off after %s. %s", plural(len(tokens), "token"), way_out)


def _answer(
    plan: Plan, ranks: Ranks, prompts: Prompts, stops: list[int], first: int, on_block: Callable[[list[Saved]], object]
) -> None:
    ranks.warm_up()
    arguments = (files_for_ranks(plan.student, plan.config), plan.config, plan.vocab_size, prompts, first, stops)
    run_job(
        ranks, "nemo_kd.jobs.generate.rank:answer", *arguments, anew=partial(_anew, plan.config), on_message=on_block
    )


def _anew(config: RunConfig) -> ModelFiles:
    return files_for_ranks(plan_generating(config).student, config)


def _stop_tokens(plan: Plan, questions: Questions) -> list[int]:
    return sorted({*stop_tokens(plan), *questions.stop_tokens})


def _settings(plan: Plan, questions: Questions, earlier: dict[str, Any]) -> dict[str, Any]:
    """All that decides the answers. The layout and the batch size don't."""
    config, model, stored = plan.config, plan.student, earlier.get("model", [None])[0]
    fingerprint = stored if stored and has_fingerprint(model, stored, config.cache) else model.identity.fingerprint
    settings = {
        "model": [fingerprint, _stop_tokens(plan, questions)],
        "way of reading rows": 2,
        "input": questions.fingerprint,
        **{f"on_policy.{key}": getattr(config.on_policy, key) for key in ("max_new_tokens", "temperature", "top_p")},
        "seed": config.seed,
        "data.seq_length": config.data.seq_length,
        "trainer.precision": {2: "bf16", 4: "fp32"}[run_dtype(config).itemsize],
    }
    if not earlier or _COLUMNS in earlier:
        settings[_COLUMNS] = questions.columns_fingerprint
    return migrate.as_in_the_journal(settings, earlier)


def _rows(
    plan: Plan, questions: Questions, file: AnswerFile, sums: Counter[str], is_of_0_1: bool
) -> Iterator[dict[str, Any]]:
    pairs = zip(questions, file.answers(), strict=True)
    answered = iter(_progress("Writing", len(questions.prompts), iterable=pairs, delay=5))
    for has_prompt, kept in questions.kept_columns():
        if not has_prompt:
            yield with_kept_columns({"messages": []}, kept)
            continue
        question, (tokens, truncated) = next(answered)
        encoder = None if is_of_0_1 and not question.conversation else questions.encoder  # which wrote ids alone
        row = answered_row(question, tokens, truncated, encoder, plan.config.data.chat_template_kwargs)
        sums.update(tokens=len(tokens), cut=int(truncated), with_ids=int("messages" in row and "input_ids" in row))
        sums["at_the_most"] += truncated and len(tokens) == plan.config.on_policy.max_new_tokens
        yield with_kept_columns(row, kept)


def _progress(name: str, total: int, **options: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 5
    return tqdm(desc=name, total=total, unit="row", mininterval=seconds, miniters=1, **options)


def _way_out(at_max_new_tokens: bool) -> str:
    if at_max_new_tokens:
        return "For whole answers, raise --max-new-tokens."
    return "For whole answers, shorten the prompt or raise data.seq_length, which limits prompt and answer together."
