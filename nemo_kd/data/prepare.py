"""From the `data.*` keys to training and validation samples."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nemo_kd.config.data import DataConfig, weighted_paths
from nemo_kd.data.choice import choose_tokenizer
from nemo_kd.data.corpus import VERSION, Corpus
from nemo_kd.data.documents import DocumentSamples
from nemo_kd.data.encoding import Encoder
from nemo_kd.data.examples import ExampleSamples, Selection
from nemo_kd.data.holdout import complement, held_out_tokens
from nemo_kd.data.loading import load_corpus, read_records
from nemo_kd.data.order import Chain, TrainingSamples
from nemo_kd.data.prepared import PreparedData
from nemo_kd.data.shapes import Conversation, Record, RowShapes
from nemo_kd.data.sources import Files, Source, find_sources, source_problems
from nemo_kd.errors import Problem, UserError, refuse
from nemo_kd.files.hashing import digest

logger = logging.getLogger(__name__)

Cut = DocumentSamples | ExampleSamples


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
) -> PreparedData:
    """Tokenize what isn't cached yet. Any number of jobs may call this at once.

    `held_out` is the share that a resumed run has left out so far. It stays out even if validation no longer reads it.
    """
    if config.path is None:
        raise UserError("data.path is not set. Name a file, a folder or a dataset.")
    refuse([*config.problems(), *source_problems(config)])
    cache = Path(cache_dir).expanduser().absolute() / "data"
    training, validation = _groups("data.path", config), _groups("data.val_path", config)
    sources = list(dict.fromkeys(source for group in training + validation for source in group.sources))

    shapes = RowShapes(config)
    firsts = [record for source in sources if (record := next(read_records(source, shapes), None))]
    refuse(_unused_columns(shapes, firsts))
    chat = any(isinstance(record.content, Conversation) for record in firsts)
    models = {"teacher": teacher_tokenizer, "student": student_tokenizer}
    tokenizer, tokenizer_dir = choose_tokenizer(config, models, chat, cache)
    encoder = Encoder(tokenizer) if tokenizer is not None else None
    corpora = {source: load_corpus(source, shapes, encoder, cache) for source in sources}
    refuse(problem for source in sources for problem in _corpus_problems(source, corpora[source], vocab_size))

    fraction = 0 if validation else config.val_fraction
    whole = Selection(config.seq_length, config.pack)
    rest = Selection(config.seq_length, config.pack, fraction or held_out)
    train = [[_cut(corpora[source], rest, cache) for source in group.sources] for group in training]
    report = []
    for groups, selection in ((training, rest), (validation, whole)):
        total = sum(group.weight for group in groups)
        for group in groups:
            for source in group.sources:
                share = f" (weight {group.weight / total:.3g})" if len(groups) > 1 else ""
                report += _describe(source, share, corpora[source], _cut(corpora[source], selection, cache), config)
    val = _validation(validation or training, corpora, config, fraction, cache)
    if validation and not any(map(len, val)):
        raise UserError(f"data.val_max_tokens={config.val_max_tokens} is less than any validation example. Raise it.")
    report.append(_totals("Training", [cut for cuts in train for cut in cuts], config))
    report.append(_totals("Validation" if validation else "Held out for validation", val, config))
    if chat and encoder:
        form = "its chat template" if encoder.tokenizer.chat_template else "no chat template"
        report.append(f"Tokenizer: {tokenizer_dir}, with {form}")

    def contents(groups: list[_Group]) -> list[list[str]]:
        return [[corpora[source].manifest.fingerprint for source in group.sources] for group in groups]

    train_fingerprint = digest(VERSION, contents(training), vars(rest))
    weights = [[group.weight for group in groups] for groups in (training, validation)]
    return PreparedData(
        train=TrainingSamples([Chain(cuts) for cuts in train], weights[0], seed),
        val=Chain(val),
        fingerprint=digest(train_fingerprint, contents(validation), weights, config.val_max_tokens),
        training_fingerprint=digest(VERSION, contents(training), weights[0], vars(whole)),
        held_out=rest.fraction,
        tokenizer_dir=tokenizer_dir,
        stop_token_ids=_stop_token_ids(encoder, chat or config.chat_template is not None),
        report=tuple(dict.fromkeys(report)) if training == validation else tuple(report),
    )


def _groups(key: str, config: DataConfig) -> list[_Group]:
    if key not in config.named_paths():
        return []
    entries = [(weight, find_sources(key, name)) for weight, name in weighted_paths(key, config.named_paths()[key])]
    weighted = [_Group(weight, sources) for weight, sources in entries if weight is not None]
    return weighted or [_Group(1.0, [source for _, sources in entries for source in sources])]


def _unused_columns(shapes: RowShapes, firsts: list[Record]) -> Iterator[str]:
    for key, shape in shapes.named.items():
        if (name := "/".join(shape.columns)) not in {record.shape for record in firsts}:
            found = f": {firsts[0].place} reads as {firsts[0].shape}" if firsts else ""
            yield f"{key}={name} applies to none of the data{found}. Correct the key or remove it."


def _corpus_problems(source: Source, corpus: Corpus, vocab_size: int) -> Iterator[str]:
    manifest = corpus.manifest
    if manifest.highest_id >= vocab_size:
        yield (
            f"{manifest.highest_id_place}: the id {manifest.highest_id} is beyond the models' vocabulary of "
            f"{vocab_size}. Tokenize the data with the models' tokenizer."
        )
    if not manifest.has_labels and corpus.size < 2:
        yield f"{source.name} is empty: it has no text to train on. Fill it, or leave it out."


def _cut(corpus: Corpus, selection: Selection, cache: Path) -> Cut:
    if corpus.manifest.has_labels:
        return ExampleSamples(corpus, selection, cache)
    runs = held_out_tokens(corpus.offsets.values, selection.fraction)
    runs = runs if selection.held_out else complement(runs, corpus.size)
    return DocumentSamples(corpus, runs, selection.seq_length, selection.pack, selection.max_tokens)


def _validation(
    groups: list[_Group], corpora: dict[Source, Corpus], config: DataConfig, fraction: float, cache: Path
) -> list[Cut]:
    """Groups share `val_max_tokens` by weight, and the sources of a group by size."""
    if config.val_path is None and not fraction:
        return []
    cuts, total = [], sum(group.weight for group in groups)
    for group in groups:
        sizes = np.array([corpora[source].size for source in group.sources])
        budgets = config.val_max_tokens * (group.weight / total) * (sizes / sizes.sum())
        for source, budget in zip(group.sources, budgets, strict=True):
            selection = Selection(config.seq_length, config.pack, fraction, bool(fraction), int(budget))
            cuts.append(_cut(corpora[source], selection, cache))
    return cuts


def _describe(source: Source, share: str, corpus: Corpus, cut: Cut, config: DataConfig) -> list[str]:
    """A source's lines in the summary. What was lost is logged too, and losing everything is an error."""
    rows = ", ".join(f"{_plural(count, 'row')} of {shape}" for shape, count in corpus.manifest.shapes.items())
    counts = cut.counts if isinstance(cut, ExampleSamples) else {}
    limit = f"data.seq_length={config.seq_length}"
    losses = {
        f"truncated to {limit}": counts.get("truncated"),
        f"dropped, because {limit} cuts off the whole answer": counts.get("answer_cut_off"),
        "dropped for having no answer to count": counts.get("no_answer"),
        "dropped for being empty": corpus.manifest.empty_rows,
    }
    notes = [f"{_plural(count, 'row')} {what}" for what, count in losses.items() if count]
    if isinstance(source, Files) and source.skipped:
        notes.append(f"{_plural(len(source.skipped), 'file')} in no known format skipped, such as {source.skipped[0]}")
    if not len(cut):
        way_out = "Raise data.seq_length." if counts.get("answer_cut_off") else "Check its answers or labels."
        text = f"No row of {source.name} is left: {'; '.join(notes)}. {way_out}"
        raise UserError(Problem("data.seq_length" if counts.get("answer_cut_off") else "", "invalid", text))
    if notes:
        logger.warning("%s: %s.", source.name, "; ".join(notes))
    return [f"{source.name}{share}: {rows}, {corpus.size:,} tokens", *(f"  {note}" for note in notes)]


def _totals(name: str, cuts: list[Cut], config: DataConfig) -> str:
    samples, tokens = sum(map(len, cuts)), sum(cut.tokens for cut in cuts)
    if not samples:
        return f"{name}: nothing"
    line = f"{name}: {tokens:,} tokens in {_plural(samples, 'sequence')} of {config.seq_length:,}"
    if examples := [cut.counts for cut in cuts if isinstance(cut, ExampleSamples)]:
        rows, counted = (sum(counts[key] for counts in examples) for key in ("rows", "counted"))
        padding = max(1 - tokens / (samples * config.seq_length), 0)
        line += f" ({padding:.0%} padding); {_plural(rows, 'example')} with {counted:,} counted tokens"
        if padding > 0.5 and not config.pack and rows > 1:
            line += "; data.pack=true would fill the sequences"
    return line


def _stop_token_ids(encoder: Encoder | None, chat: bool) -> tuple[int, ...]:
    if encoder is None:
        return ()
    end_of_turn = encoder.tokenizer.get_added_vocab().get(encoder.format.stop_token) if chat else None
    return tuple(dict.fromkeys(encoder.end if end_of_turn is None else [end_of_turn, *encoder.end]))


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
