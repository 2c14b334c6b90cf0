"""From the `data.*` keys to training and validation samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nemo_kd.config.data import DataConfig, weighted_paths
from nemo_kd.data.choice import choose_tokenizer
from nemo_kd.data.corpus import VERSION, Corpus
from nemo_kd.data.documents import DocumentSamples
from nemo_kd.data.encoding import Encoder, stop_token_ids
from nemo_kd.data.examples import ExampleSamples, Selection
from nemo_kd.data.holdout import complement, held_out_tokens
from nemo_kd.data.loading import load_corpus, read_records
from nemo_kd.data.order import Chain, TrainingSamples
from nemo_kd.data.prepared import PreparedData
from nemo_kd.data.rows import Conversation, RowShapes
from nemo_kd.data.sources import Source, find_sources, source_problems
from nemo_kd.data.summary import Cut, describe_source, total, totals, warn_of_small_validation
from nemo_kd.data.teacher.preparing import (
    Reader,
    describe_side,
    teacher_corpus,
    teacher_encoder,
    teacher_side,
    translation_between,
)
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.data.unused import unused_chat_keys, unused_columns, unused_renames
from nemo_kd.errors import UserError, refuse
from nemo_kd.files.hashing import digest
from nemo_kd.files.paths import user_path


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
    held_out: float = 0,
    answer_room: int = 0,
    teacher: Reader | None = None,
) -> PreparedData:
    """Tokenize what isn't cached yet. Any number of jobs may call this at once.

    `held_out` is the share that a resumed run has left out so far. It stays out even if validation no longer reads it.
    `answer_room` is the most tokens that the student may write. With 0, rows that have no answer are dropped.
    Without a `teacher`, nothing is prepared that only a teacher would read.
    """
    if config.path is None:
        raise UserError("data.path is not set. Name a file, a folder or a dataset.")
    refuse([*config.problems(), *source_problems(config)])
    cache = user_path(cache_dir).absolute() / "data"
    training, validation = _groups("data.path", config), _groups("data.val_path", config)
    sources = list(dict.fromkeys(source for group in training + validation for source in group.sources))

    shapes = RowShapes(config)
    firsts = [record for source in sources if (record := next(read_records(source, shapes), None))]
    refuse(unused_columns(shapes, firsts))
    chats = [record.content for record in firsts if isinstance(record.content, Conversation)]
    other = (
        load_tokenizer(teacher_tokenizer) if teacher and teacher.config.cross_tokenizer and teacher_tokenizer else None
    )
    models = {"teacher": None if other else teacher_tokenizer, "student": student_tokenizer}
    tokenizer, tokenizer_dir = choose_tokenizer(config, models, bool(chats), cache)
    encoder = Encoder(tokenizer, config) if tokenizer is not None else None
    refuse(unused_chat_keys(config, [each and each.chat_template for each in (tokenizer, other)], bool(chats)))
    corpora = {source: load_corpus(source, shapes, encoder, cache, answer_room > 0) for source in sources}
    refuse(problem for source in sources for problem in _corpus_problems(source, corpora[source], vocab_size))
    refuse(unused_renames(shapes, corpora.values()))

    their_encoder = teacher_encoder(teacher, other or tokenizer, corpora, config)
    theirs = {
        source: teacher_corpus(source, corpus, shapes, their_encoder, config, cache, answer_room > 0)
        for source, corpus in corpora.items()
        if their_encoder and corpus.manifest.has_labels
    }

    def cut(source: Source, selection: Selection) -> Cut:
        return _cut(corpora[source], theirs.get(source), selection, answer_room, cache)

    fraction = 0 if validation else config.val_fraction
    whole = Selection(config.seq_length, config.pack)
    rest = Selection(config.seq_length, config.pack, fraction or held_out)
    train = [[cut(source, rest) for source in group.sources] for group in training]
    report, described = [], set()
    for groups, selection in ((training, rest), (validation, whole)):
        weight = sum(group.weight for group in groups)
        for group in groups:
            for source in group.sources:
                share = f" (weight {group.weight / weight:.3g})" if len(groups) > 1 else ""
                if source not in described:
                    described.add(source)
                    report += describe_source(
                        source, share, corpora[source], cut(source, selection), config, answer_room > 0
                    )
    val = _validation(validation or training, corpora, config, fraction, cut)
    if validation and not any(map(len, val)):
        raise UserError(f"data.val_max_tokens={config.val_max_tokens} is less than any validation example. Raise it.")
    if training != validation:
        warn_of_small_validation(val, config)
    trained = [each for cuts in train for each in cuts]
    report.append(totals("Training", trained, config))
    report.append(totals("Validation" if validation else "Held out for validation", val, config))
    if chats and encoder:
        form = "its chat template" if encoder.tokenizer.chat_template else "no chat template"
        report.append(f"Tokenizer: {tokenizer_dir}, with {form}")
    side = translation = None
    if teacher and encoder and their_encoder:
        if other and tokenizer_dir and teacher_tokenizer:
            folders = (tokenizer_dir, teacher_tokenizer)
            translation = translation_between((encoder, their_encoder), folders, vocab_size, chats, teacher)
        side = teacher_side(trained + val, (encoder, their_encoder), translation, config, teacher)
        report += describe_side(side, Chain(trained), corpora)

    def content(source: Source) -> str:
        own = corpora[source].manifest.fingerprint
        if source in theirs:
            return digest(own, theirs[source].manifest.fingerprint)
        return digest(own, side.prefix.tolist()) if side and len(side.prefix) else own

    def contents(groups: list[_Group]) -> list[list[str]]:
        return [list(map(content, group.sources)) for group in groups]

    def room(groups: list[_Group]) -> list[int]:
        """Only where it shapes the samples, so that other data keeps the fingerprints that earlier runs stored."""
        has_prompts = any(corpora[source].manifest.prompts for group in groups for source in group.sources)
        return [answer_room] if answer_room and has_prompts else []

    packing = room(training) if config.pack else []
    train_fingerprint = digest(VERSION, contents(training), vars(rest), *packing)
    is_answering = answer_room > 0 and any(corpus.manifest.has_labels for corpus in corpora.values())
    weights = [[group.weight for group in groups] for groups in (training, validation)]
    return PreparedData(
        train=TrainingSamples([Chain(cuts) for cuts in train], weights[0], seed),
        val=Chain(val),
        fingerprint=digest(
            train_fingerprint, contents(validation), weights, config.val_max_tokens, *room(validation or training)
        ),
        training_fingerprint=digest(VERSION, contents(training), weights[0], vars(whole), *packing),
        held_out=rest.fraction,
        tokenizer_dir=tokenizer_dir,
        stop_token_ids=stop_token_ids(encoder, chats, is_answering or config.chat_template is not None),
        report=tuple(report),
        has_answers=total(trained, "counted") > 0 or any(isinstance(each, DocumentSamples) for each in trained),
        prompts_alone=total(trained + val, "prompts") > 0,
        teacher_side=side,
    )


def _groups(key: str, config: DataConfig) -> list[_Group]:
    if key not in config.named_paths():
        return []
    entries = [(weight, find_sources(key, name)) for weight, name in weighted_paths(key, config.named_paths()[key])]
    weighted = [_Group(weight, sources) for weight, sources in entries if weight is not None]
    return weighted or [_Group(1.0, [source for _, sources in entries for source in sources])]


def _corpus_problems(source: Source, corpus: Corpus, vocab_size: int) -> Iterator[str]:
    manifest = corpus.manifest
    if manifest.highest_id >= vocab_size:
        yield (
            f"{manifest.highest_id_place}: the id {manifest.highest_id} is beyond the models' vocabulary of "
            f"{vocab_size}. Tokenize the data with the models' tokenizer."
        )
    if not manifest.has_labels and corpus.size < 2:
        yield f"{source.name} is empty: it has no text to train on. Fill it, or leave it out."


def _cut(corpus: Corpus, teachers: Corpus | None, selection: Selection, answer_room: int, cache: Path) -> Cut:
    if corpus.manifest.has_labels:
        return ExampleSamples(corpus, selection, answer_room, cache, teachers)
    runs = held_out_tokens(corpus.offsets.values, selection.fraction)
    runs = runs if selection.held_out else complement(runs, corpus.size)
    return DocumentSamples(corpus, runs, selection.seq_length, selection.pack, selection.max_tokens)


def _validation(
    groups: list[_Group],
    corpora: dict[Source, Corpus],
    config: DataConfig,
    fraction: float,
    cut: Callable[[Source, Selection], Cut],
) -> list[Cut]:
    """Groups share `val_max_tokens` by weight, and the sources of a group by size."""
    if config.val_path is None and not fraction:
        return []
    cuts, weight = [], sum(group.weight for group in groups)
    for group in groups:
        sizes = np.array([corpora[source].size for source in group.sources])
        budgets = config.val_max_tokens * (group.weight / weight) * (sizes / sizes.sum())
        for source, budget in zip(group.sources, budgets, strict=True):
            selection = Selection(config.seq_length, config.pack, fraction, bool(fraction), int(budget))
            cuts.append(cut(source, selection))
    return cuts
