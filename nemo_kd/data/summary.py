"""What the user is told of their data before training starts."""

import logging

from nemo_kd.config.data import DataConfig
from nemo_kd.data.corpus import Corpus
from nemo_kd.data.documents import DocumentSamples
from nemo_kd.data.examples import ExampleSamples
from nemo_kd.data.notices import findings, metadata_line, plural
from nemo_kd.data.sources import Files, Source
from nemo_kd.errors import Problem, UserError, refuse

logger = logging.getLogger(__name__)

Cut = DocumentSamples | ExampleSamples
FEW_VALIDATION_TOKENS = 1000


def describe_source(source: Source, share: str, corpus: Corpus, cut: Cut, config: DataConfig) -> list[str]:
    """A source's lines in the summary. What was lost is logged too, and losing too much is an error."""
    rows = ", ".join(f"{plural(count, 'row')} of {shape}" for shape, count in corpus.manifest.shapes.items())
    counts = cut.counts if isinstance(cut, ExampleSamples) else {}
    limit = f"data.seq_length={config.seq_length}"
    losses = {
        f"truncated to {limit}": counts.get("truncated"),
        f"dropped, because {limit} cuts off the whole answer": counts.get("answer_cut_off"),
        "dropped for having no answer to count": counts.get("no_answer"),
        "dropped for being empty": corpus.manifest.empty_rows,
    }
    notes = [f"{plural(count, 'row')} {what}" for what, count in losses.items() if count]
    if isinstance(source, Files) and source.skipped:
        notes.append(f"{plural(len(source.skipped), 'file')} in no known format skipped, such as {source.skipped[0]}")
    tally, accepted = corpus.manifest.notices, [*config.accept_lost, *["reasoning"] * (config.reasoning == "drop")]
    found = list(findings(tally, sum(corpus.manifest.shapes.values()) - corpus.manifest.empty_rows, accepted))
    refuse(f"{source.name}: {finding.message}" for finding in found if finding.stops)
    for finding in found:
        logger.warning("%s: %s", source.name, finding.message)
    if not len(cut):
        way_out = "Raise data.seq_length." if counts.get("answer_cut_off") else "Check its answers or labels."
        text = f"No row of {source.name} is left: {'; '.join(notes)}. {way_out}"
        raise UserError(Problem("data.seq_length" if counts.get("answer_cut_off") else "", "invalid", text))
    if notes:
        logger.warning("%s: %s.", source.name, "; ".join(notes))
    notes += [finding.summary for finding in found] + metadata_line(tally)
    return [f"{source.name}{share}: {rows}, {corpus.size:,} tokens", *(f"  {note}" for note in notes)]


def totals(name: str, cuts: list[Cut], config: DataConfig) -> str:
    samples, tokens = sum(map(len, cuts)), sum(cut.tokens for cut in cuts)
    if not samples:
        return f"{name}: nothing"
    line = f"{name}: {tokens:,} tokens in {plural(samples, 'sequence')} of {config.seq_length:,}"
    if examples := [cut.counts for cut in cuts if isinstance(cut, ExampleSamples)]:
        rows, counted = (sum(counts[key] for counts in examples) for key in ("rows", "counted"))
        padding = max(1 - tokens / (samples * config.seq_length), 0)
        line += f" ({padding:.0%} padding); {plural(rows, 'example')} with {counted:,} counted tokens"
        if padding > 0.5 and not config.pack and rows > 1:
            line += "; data.pack=true would fill the sequences"
    return line


def warn_of_small_validation(cuts: list[Cut], config: DataConfig) -> None:
    tokens = sum(cut.counts["counted"] if isinstance(cut, ExampleSamples) else cut.tokens for cut in cuts)
    if cuts and tokens < FEW_VALIDATION_TOKENS:
        key = "Add to data.val_path" if config.val_path else "Raise data.val_fraction, or set data.val_path"
        key = "Raise data.val_max_tokens" if config.val_max_tokens < FEW_VALIDATION_TOKENS else key
        logger.warning(
            "Validation rests on only %s held out, too few to compare runs by. %s.", plural(tokens, "token"), key
        )
