"""From the `data.*` keys to training and validation samples."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nemo_kd.config.data import DataConfig, weighted_paths
from nemo_kd.config.score import REFERENCE, ScoreConfig
from nemo_kd.data.batching.documents import DocumentSamples
from nemo_kd.data.batching.examples import ExampleSamples, Fit, Selection, unanswered_rows
from nemo_kd.data.batching.holdout import Division, Split, UsableRows
from nemo_kd.data.batching.samples import Chain, TrainingSamples
from nemo_kd.data.corpus.building import Corpora, SourceReader, unused_chat_keys
from nemo_kd.data.corpus.encoding import Encoder, marks_of
from nemo_kd.data.corpus.storage import VERSION, Corpus, array_hash
from nemo_kd.data.notices import plural
from nemo_kd.data.prepared import Cut, PreparedData, check_length, describe_source, describe_total, total, warn_if_few
from nemo_kd.data.prompts import Asked
from nemo_kd.data.readings import for_resuming
from nemo_kd.data.rows import Record
from nemo_kd.data.rows.columns import TEACHER_ID
from nemo_kd.data.scored import ScoredPrompt, scored_prompts, without_trained
from nemo_kd.data.sources.api_batches import with_batches_joined
from nemo_kd.data.sources.finding import Source, find_sources, source_problems
from nemo_kd.data.teacher.preparing import TeacherData, TeacherTokens, describe_side, template_problems
from nemo_kd.data.teacher.routing import Routing
from nemo_kd.data.tokenizer import choose_tokenizer, load_tokenizer
from nemo_kd.errors import Problem, UserError, listed, refuse, unused
from nemo_kd.files.hashing import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Group:
    """Sources that are drawn from as one."""

    weight: float
    sources: list[Source]


def prepare_data(
    config: DataConfig,
    *,
    teacher_tokenizer: Path | None,
    student_tokenizer: Path | None,
    vocab_size: int,
    cache_dir: Path,
    seed: int,
    begun: Split | None = None,
    is_default_length: bool = False,
    optional: Collection[str] = (),
    answer_room: int = 0,
    teachers: Mapping[str, TeacherTokens] = {},
    score: ScoreConfig | None = None,
) -> PreparedData:
    """Tokenize what isn't cached yet. Any number of jobs may call this at once.

    `begun` is the split of a run or a recording that has begun on this data. What that lost then stops nothing now.
    The `optional` keys need not have an effect on it.
    `answer_room` is the most tokens that the student may generate. With 0, rows that have no answer are dropped.
    `teacher_tokenizer` is that of the `teachers` that share the student's vocabulary. An only one has the name "".
    """
    if config.path is None:
        raise UserError("data.path is not set. Name a file, a folder or a dataset.")
    refuse([*config.problems(), *source_problems(config)])
    config = for_resuming(config, is_split_by_content=begun.by_content) if begun else config

    def refuse_unused(problems: Iterator[Problem]) -> None:
        groups = {key.rpartition(".")[0] for key in optional if key.count(".") > 1}  # a mapping is refused as a whole
        refuse(each for each in problems if not each.key.startswith(tuple(optional)) and each.key not in groups)

    training, validation = _groups("data.path", config), _groups("data.val_path", config)
    sources = list(dict.fromkeys(source for group in training + validation for source in group.sources))
    reader = SourceReader(config, sources, cache_dir, on_policy=answer_room > 0, teachers=list(filter(None, teachers)))
    refuse_unused(reader.unused_columns())
    cache, chats = reader.cache, reader.chats

    across = {name: each.tokenizer_dir for name, each in teachers.items() if each.config.cross_tokenizer}
    others = {name: load_tokenizer(folder) for name, folder in across.items() if folder}
    if chats and config.chat_template is None and config.tokenizer is None:
        refuse(template_problems({name: each for name, each in teachers.items() if name and name not in across}))
    models = {"teacher": teacher_tokenizer, "student": student_tokenizer}
    tokenizer, tokenizer_dir = choose_tokenizer(config, models, cache, chat=bool(chats))
    marks = {mark for other in others.values() for mark in marks_of(other) if mark in str(other.chat_template)}
    encoder = Encoder(tokenizer, config, marks) if tokenizer is not None else None
    templates = [each and each.chat_template for each in (tokenizer, *others.values())]
    refuse_unused(unused_chat_keys(config, templates, chat=bool(chats)))
    corpora = {source: reader.corpus(source, encoder) for source in sources}
    refuse(problem for source in sources for problem in _corpus_problems(source, corpora[source], vocab_size))
    refuse_unused(reader.unused_renames(corpora.values()))

    routing = Routing({name: each.config for name, each in teachers.items()}, corpora)
    theirs = {
        name: TeacherData(teacher, others.get(name, tokenizer), encoder, reader, own)
        for name, teacher in teachers.items()
        if _has_contexts(own := routing.corpora(name)) or teacher.config.reads_own_tokens
    }
    if not teachers and _has_contexts(corpora):
        log.warning("The column teacher_context is not read, as there is no teacher to see it.")

    selection = Selection(config.seq_length, config.pack, answer_room)
    fits = {source: Fit(corpus, selection, cache) for source, corpus in corpora.items() if corpus.manifest.has_labels}
    report, shares = [], dict[Source, str]()
    for groups in (training, validation):
        for group in groups:
            share = f" (weight {group.weight / sum(each.weight for each in groups):.3g})" if groups[1:] else ""
            shares = dict.fromkeys(group.sources, share) | shares
    only_validated = set(sources) - {source for group in training for source in group.sources}
    used = ([score.reference_column or REFERENCE] if score else []) + [TEACHER_ID] * bool(routing.names)
    describe = partial(describe_source, config=config, on_policy=answer_room > 0, used_columns=used)
    for source, corpus in corpora.items():
        counts = fits[source].counts if source in fits else Counter[str]()
        report += describe(
            source, shares[source], corpus, counts, scores_prompts=bool(score) and source in only_validated
        )
        check_length(source, counts, config, is_default=is_default_length or config.length is None)

    def usable(source: Source) -> UsableRows:
        corpus = corpora[source]
        return UsableRows(corpus, fits[source].rows.values if source in fits else np.arange(corpus.rows))

    def rows_of(groups: list[_Group]) -> dict[Source, UsableRows]:
        return {source: usable(source) for group in groups for source in group.sources}

    teacher_of: dict[Cut, str] = {}

    def cut(source: Source, whole: np.ndarray, max_tokens: int | None = None) -> Iterator[Cut]:
        for name, part, share in routing.divided(source, whole):
            corpus, limit = corpora[source], max_tokens and int(max_tokens * share)
            if source in fits:
                frames = theirs[name].corpora[source] if name in theirs else None
                made: Cut = ExampleSamples(
                    corpus, fits[source], part, replace(selection, max_tokens=limit), cache, frames
                )
            else:
                made = DocumentSamples(corpus, part, config.seq_length, config.pack, cache, limit)
            teacher_of[made] = name
            yield made

    split = begun or Split(config.held_out_share)
    division = Division(rows_of(training), rows_of(validation), split)
    train = [[each for source in group.sources for each in cut(source, division.trained[source])] for group in training]
    if spent := [group for group, cuts in zip(training, train, strict=True) if not any(map(len, cuts))]:
        raise UserError(
            f"Every row of {listed([source.name for source in spent[0].sources])} is a validation row, so none is "
            "left to train on. Take it out of data.path, or validate on other rows."
        )
    parts = division.validated if validation else division.held_out if config.val_fraction and split.fraction else {}
    budgets = _budgets(validation or training, corpora, config.val_max_tokens) if parts else []
    val = [each for source, budget in budgets for each in cut(source, parts[source], budget)]
    if validation and any(map(len, parts.values())) and not any(map(len, val)):
        raise UserError(f"data.val_max_tokens={config.val_max_tokens} is less than any validation example. Raise it.")
    fate = "validation rows too, and are not trained on" if split.avoids_val_path else "trained on, and not scored"
    report += (f"{source.name}: {count:,} row(s) are {fate}" for source, count in division.shared.items() if count)
    if parts and not division.is_one_set and not score:
        warn_if_few(total(val), config)

    trained = [each for cuts in train for each in cuts]
    report.append(describe_total("Training", trained, config))
    title = "Validation, on the training data itself" if division.is_one_set else "Validation"
    report.append(describe_total(title if validation else "Held out for validation", val, config))
    if chats and encoder:
        form = "its chat template" if encoder.tokenizer.chat_template else "no chat template"
        report.append(f"Tokenizer: {tokenizer_dir}, with {form}")
    sides = {}
    for name in teachers:
        taught, judged = ([each for each in cuts if teacher_of[each] == name] for cuts in (trained, val))
        if name and not any(map(len, taught + judged)):
            raise UserError(unused(f"teachers.{name}", f"as no row has that {TEACHER_ID}. Remove it, or give it data."))
        report += [describe_total(f"Taught by {name}", taught, config)] * bool(name)
        if name in theirs and tokenizer_dir:
            sides[name] = theirs[name].side(taught + judged, tokenizer_dir, vocab_size)
            report += describe_side(sides[name], Chain(taught or judged), theirs[name].contexts)

    def for_teacher(source: Source, record: Record, asked: Asked) -> tuple[str, list[int]]:
        if (name := routing.teacher_of(source, record)) not in sides:
            return name, asked.tokens
        return name, theirs[name].prompt(sides[name], record, asked.tokens, asked.turns)

    def scorable(source: Source) -> UsableRows:
        """A prompt alone is no sample, and has no labels to count."""
        corpus, is_own = corpora[source], source in only_validated and not answer_room
        alone = unanswered_rows(corpus) if is_own else np.empty(0, int)
        return UsableRows(corpus, np.union1d(parts[source], alone))

    scored, is_seen = list[ScoredPrompt](), division.is_one_set
    if score:
        held_out = {source: scorable(source) for source in parts if source in fits}
        scored = scored_prompts(score, held_out, reader, encoder, for_teacher)
        if not is_seen:
            seen = [UsableRows(corpora[source], rows) for source, rows in division.trained.items() if source in fits]
            scored, is_seen = without_trained(scored, seen)
        report.append(f"Scored: the answers to {plural(len(scored), 'prompt')}")

    def content(source: Source) -> str:
        own = corpora[source].manifest.fingerprint
        for name, side in sides.items():
            if source in theirs[name].corpora:
                own = digest(own, theirs[name].corpora[source].manifest.fingerprint)
            elif len(side.prefix):
                own = digest(own, side.prefix.tolist())
        return routing.with_teachers(source, own)

    def contents(groups: list[_Group]) -> list[list[str]]:
        return [list(map(content, group.sources)) for group in groups]

    def room(groups: list[_Group]) -> list[int]:
        """Only where it shapes the samples, so that other data keeps the fingerprints that earlier runs stored."""
        has_prompts = any(corpora[source].manifest.prompts for group in groups for source in group.sources)
        return [answer_room] if answer_room and has_prompts else []

    def trained_on(fraction: float, *weights: list[float]) -> str:
        cutting = {"seq_length": config.seq_length, "pack": config.pack, "held_out": False, "max_tokens": None}
        chosen = [list(map(array_hash, division.trained.values()))] if split.by_content else []
        packing = room(training) if config.pack else []
        return digest(VERSION, contents(training), *weights, cutting | {"fraction": fraction or 0}, *packing, *chosen)

    has_turns = (answer_room > 0 and bool(fits)) or config.chat_template is not None
    weights = [[group.weight for group in groups] for groups in (training, validation)]
    limits = [config.val_max_tokens, *room(validation or training)]
    validated = [(content(source), array_hash(parts[source]), budget) for source, budget in budgets]
    return PreparedData(
        train=TrainingSamples([Chain(cuts) for cuts in train], weights[0], seed),
        val=Chain(val),
        fingerprint=digest(trained_on(split.fraction), contents(validation), weights, *limits),
        training_fingerprint=trained_on(0, weights[0]),
        validation_fingerprint=digest(validated, config.seq_length, config.pack),
        split=replace(split, avoids_val_path=split.avoids_val_path and any(division.shared.values())),
        validates_on_training_data=division.is_one_set,
        files=tuple(path for source in sources for path in source.paths),
        tokenizer_dir=tokenizer_dir,
        stop_token_ids=encoder.stop_tokens(chats, corpora.values(), has_turns=has_turns) if encoder else (),
        report=tuple(report),
        has_examples=bool(fits),
        has_answers=total(trained)["counted"] > 0 or any(isinstance(each, DocumentSamples) for each in trained),
        prompts_alone=total(trained + val)["prompts"] > 0,
        taught=list(zip(Chain(trained + val).starts, map(teacher_of.__getitem__, trained + val), strict=False)),
        sides=sides,
        scored=scored,
        scores_training_prompts=is_seen,
    )


def _groups(key: str, config: DataConfig) -> list[_Group]:
    if key not in config.named_paths():
        return []
    entries = [(weight, find_sources(key, name)) for weight, name in weighted_paths(key, config.named_paths()[key])]
    weighted = [_Group(weight, sources) for weight, sources in entries if weight is not None]
    return weighted or [_Group(1.0, with_batches_joined([source for _, sources in entries for source in sources]))]


def _has_contexts(corpora: Corpora) -> bool:
    return any(corpus.manifest.teacher_contexts for corpus in corpora.values())


def _corpus_problems(source: Source, corpus: Corpus, vocab_size: int) -> Iterator[str]:
    yield from corpus.id_problems(vocab_size, "models'")
    if not corpus.manifest.has_labels and corpus.size < 2:
        yield f"{source.name} is empty: it has no text to train on. Fill it, or leave it out."


def _budgets(groups: list[_Group], corpora: Corpora, tokens: int) -> list[tuple[Source, int]]:
    """Groups share the validation tokens by weight, and the sources of a group by size."""
    budgets, weight = [], sum(group.weight for group in groups)
    for group in groups:
        sizes = np.array([corpora[source].size for source in group.sources])
        shares = tokens * (group.weight / weight) * (sizes / max(sizes.sum(), 1))
        budgets += [(source, int(share)) for source, share in zip(group.sources, shares, strict=True)]
    return budgets
