"""From the `data.*` keys to training and validation samples."""

from collections.abc import Iterator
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
) -> PreparedData:
    """Tokenize what isn't cached yet. Any number of jobs may call this at once.

    `held_out` is the share that a resumed run has left out so far. It stays out even if validation no longer reads it.
    `answer_room` is the most tokens that the student may write. With 0, rows that have no answer are dropped.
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
    models = {"teacher": teacher_tokenizer, "student": student_tokenizer}
    tokenizer, tokenizer_dir = choose_tokenizer(config, models, bool(chats), cache)
    encoder = Encoder(tokenizer, config) if tokenizer is not None else None
    refuse(unused_chat_keys(config, tokenizer and tokenizer.chat_template, bool(chats)))
    corpora = {source: load_corpus(source, shapes, encoder, cache, answer_room > 0) for source in sources}
    refuse(problem for source in sources for problem in _corpus_problems(source, corpora[source], vocab_size))
    refuse(unused_renames(shapes, corpora.values()))

    fraction = 0 if validation else config.val_fraction
    whole = Selection(config.seq_length, config.pack)
    rest = Selection(config.seq_length, config.pack, fraction or held_out)
    train = [[_cut(corpora[source], rest, answer_room, cache) for source in group.sources] for group in training]
    report, described = [], set()
    for groups, selection in ((training, rest), (validation, whole)):
        weight = sum(group.weight for group in groups)
        for group in groups:
            for source in group.sources:
                share = f" (weight {group.weight / weight:.3g})" if len(groups) > 1 else ""
                if source not in described:
                    described.add(source)
                    cut = _cut(corpora[source], selection, answer_room, cache)
                    report += describe_source(source, share, corpora[source], cut, config, answer_room > 0)
    val = _validation(validation or training, corpora, config, fraction, answer_room, cache)
    if validation and not any(map(len, val)):
        raise UserError(f"data.val_max_tokens={config.val_max_tokens} is less than any validation example. Raise it.")
    if training != validation:
        warn_of_small_validation(val, config)
    trained = [cut for cuts in train for cut in cuts]
    report.append(totals("Training", trained, config))
    report.append(totals("Validation" if validation else "Held out for validation", val, config))
    if chats and encoder:
        form = "its chat template" if encoder.tokenizer.chat_template else "no chat template"
        report.append(f"Tokenizer: {tokenizer_dir}, with {form}")

    def contents(groups: list[_Group]) -> list[list[str]]:
        return [[corpora[source].manifest.fingerprint for source in group.sources] for group in groups]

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
        has_answers=total(trained, "counted") > 0 or any(isinstance(cut, DocumentSamples) for cut in trained),
        prompts_alone=total(trained + val, "prompts") > 0,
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


def _cut(corpus: Corpus, selection: Selection, answer_room: int, cache: Path) -> Cut:
    if corpus.manifest.has_labels:
        return ExampleSamples(corpus, selection, answer_room, cache)
    runs = held_out_tokens(corpus.offsets.values, selection.fraction)
    runs = runs if selection.held_out else complement(runs, corpus.size)
    return DocumentSamples(corpus, runs, selection.seq_length, selection.pack, selection.max_tokens)


def _validation(
    groups: list[_Group],
    corpora: dict[Source, Corpus],
    config: DataConfig,
    fraction: float,
    answer_room: int,
    cache: Path,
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
            cuts.append(_cut(corpora[source], selection, answer_room, cache))
    return cuts
