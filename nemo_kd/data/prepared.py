"""The result of preparing data, and how it is shown to the user."""

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nemo_kd.config.data import DataConfig, plain_name
from nemo_kd.data.batching.documents import DocumentSamples
from nemo_kd.data.batching.examples import ExampleSamples
from nemo_kd.data.batching.holdout import Split
from nemo_kd.data.batching.samples import Chain, Example, Prompt, TrainingSamples
from nemo_kd.data.corpus.storage import Corpus
from nemo_kd.data.notices import MOST_LOST, names_of, plural, report_losses, unread_metadata, without_column
from nemo_kd.data.sources.finding import Source, skipped_files
from nemo_kd.data.teacher.side import TeacherSide
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.errors import Problem, UserError, listed
from nemo_kd.files.text import visible

if TYPE_CHECKING:
    from nemo_kd.data.scored import ScoredPrompt

log = logging.getLogger(__name__)

Cut = DocumentSamples | ExampleSamples
FEW_VALIDATION_TOKENS = 1000
_SHOWN = 400


def describe_source(
    source: Source,
    share: str,
    corpus: Corpus,
    counts: Counter[str],
    config: DataConfig,
    *,
    on_policy: bool,
    used_columns: Sequence[str],
    scores_prompts: bool,
) -> list[str]:
    """Its lines in the summary, with the `counts` of its `Fit`. What was lost is logged, and too much is an error."""
    only_scored = min(corpus.manifest.prompts, counts["no_answer"]) * scores_prompts
    rows = ", ".join(f"{plural(count, 'row')} of {shape}" for shape, count in corpus.manifest.shapes.items())
    limit = f"data.seq_length={config.seq_length}"
    losses = {
        f"truncated to {limit}": counts["truncated"],
        f"dropped, because {limit} cuts off the whole answer": counts["answer_cut_off"],
        f"dropped, because the prompt leaves no room for an answer in {limit}": counts["no_room"],
        "dropped for having no answer to count": counts["no_answer"] - only_scored,
        "dropped for being empty": corpus.manifest.empty_rows,
    }
    notes = [f"{plural(count, 'row')} {what}" for what, count in losses.items() if count]
    notes += filter(None, [skipped_files(source)])
    tally = without_column(corpus.manifest.notices, *map(plain_name, used_columns))
    lost = report_losses(tally, corpus.manifest.filled_rows, config.accepted_losses, f"{source.name}: ")
    is_too_long = counts["answer_cut_off"] + counts["no_room"]
    if counts and counts["examples"] + only_scored == is_too_long:
        way_out = f"Raise data.seq_length: {_fitting_length(counts)}" if is_too_long else _way_to_answers(corpus)
        text = f"No row of {source.name} is left: {'; '.join(notes)}. {way_out}"
        raise UserError(Problem("data.seq_length" if is_too_long else "", "invalid", text))
    if notes:
        log.warning("%s: %s.", source.name, "; ".join(notes))
    if only_scored:
        notes.append(f"{plural(only_scored, 'prompt')} alone, which only the score uses")
    if on_policy and counts["all_counted"]:
        notes.append(
            f"{plural(counts['all_counted'], 'row')} in which every token counts, taken as plain text: the first "
            "quarter is the prompt. Labels of -100 mark a prompt."
        )
    notes += [*lost, f"not trained on: {names}"] if (names := unread_metadata(tally)) else lost
    return [f"{source.name}{share}: {rows}, {corpus.size:,} tokens", *(f"  {note}" for note in notes)]


def check_length(source: Source, counts: Counter[str], config: DataConfig, *, is_default: bool) -> None:
    lost = counts["truncated"] + counts["answer_cut_off"] + counts["no_room"]
    if "length" not in config.accept_lost and lost > (MOST_LOST if is_default else 0.5) * counts["examples"]:
        length = f"{'the default ' * is_default}data.seq_length={config.seq_length}"
        ways = f"Set data.seq_length: {_fitting_length(counts)} To train on what fits, set data.accept_lost=length."
        text = f"{source.name}: {length} cuts tokens off {lost:,} of {plural(counts['examples'], 'example')}. {ways}"
        raise UserError(Problem("data.seq_length", "invalid", text))


def _fitting_length(counts: Counter[str]) -> str:
    longest = counts["longest"]
    return f"the longest needs {longest:,} tokens, and data.seq_length={-(-longest // 16) * 16} fits them all."


def _way_to_answers(corpus: Corpus) -> str:
    if not corpus.manifest.prompts:
        return "Check its answers or labels."
    text = (
        "It holds prompts with no answers. Set on_policy.fraction=1, so that the student writes the answers, or run "
        "`nemo-kd generate TEACHER --data ... --out ...`, so that the teacher does."
    )
    tally = corpus.manifest.notices
    if unread := [name for kind in ("column", "metadata") for name in names_of(kind, tally) if name]:
        text += (
            f" If the answers are in a column that wasn't read ({listed(unread)}), "
            "set data.prompt_column and data.completion_column."
        )
    return text


def total(cuts: list[Cut]) -> Counter[str]:
    """The sum of their `counts`. Plain text has only `samples`, `tokens` and, for those same tokens, `text`."""
    return sum((cut.counts for cut in cuts), Counter[str]())


def describe_total(name: str, cuts: list[Cut], config: DataConfig) -> str:
    counts = total(cuts)
    samples, tokens = counts["samples"], counts["tokens"]
    if not samples:
        return f"{name}: nothing"
    line = f"{name}: {tokens:,} tokens in {plural(samples, 'sequence')} of {config.seq_length:,}"
    if any(isinstance(cut, ExampleSamples) for cut in cuts):
        rows, counted, prompts, room = (counts[count] for count in ("rows", "counted", "prompts", "room"))
        padding = max(1 - tokens / (samples * config.seq_length), 0)
        line += f" ({padding:.0%} padding); {plural(rows, 'example')}"
        if counted or not prompts:
            line += f" with {counted:,} counted tokens"
        if prompts:
            line += f", of which {plural(prompts, 'prompt')} alone, with room for {room:,} tokens of answers"
        if padding > 0.5 and not config.pack and rows > 1:
            line += "; data.pack=true would fill the sequences"
    return line


def warn_if_few(validated: Counter[str], config: DataConfig) -> None:
    if (tokens := validated["counted"] + validated["text"] + validated["room"]) < FEW_VALIDATION_TOKENS:
        key = "Add to data.val_path" if config.val_path else "Raise data.val_fraction, or set data.val_path"
        key = "Raise data.val_max_tokens" if config.val_max_tokens < FEW_VALIDATION_TOKENS else key
        few = plural(tokens, "token")
        log.warning("Validation rests on only %s held out, too few to compare runs by. %s.", few, key)


@dataclass(frozen=True)
class PreparedData:
    train: TrainingSamples
    val: Chain
    fingerprint: str
    """Of the tokens and the settings that shape the samples. The seed, batch sizes and file names have no part."""
    training_fingerprint: str
    """The same, of what is trained on."""
    validation_fingerprint: str
    split: Split
    validates_on_training_data: bool
    files: tuple[Path, ...]
    tokenizer_dir: Path | None
    """The tokenizer, with the template that training uses."""
    stop_token_ids: tuple[int, ...]
    report: tuple[str, ...]
    has_examples: bool
    """As against plain text."""
    has_answers: bool
    """Whether any training row has loss tokens of its own."""
    prompts_alone: bool
    """Whether any training or validation row is a prompt that awaits its answer."""
    taught: Sequence[tuple[int, str]]
    """From each of these sequence numbers on, the name of the teacher."""
    sides: Mapping[str, TeacherSide]
    """By name, for each teacher that reads other tokens than the student."""
    scored: Sequence["ScoredPrompt"] = ()
    scores_training_prompts: bool = False

    @property
    def teacher_side(self) -> TeacherSide | None:
        """That of the only teacher."""
        return self.sides.get("")

    @property
    def teacher_tokenizer(self) -> str | None:
        return self.teacher_side.tokenizer if self.teacher_side else None

    def seen_by(self, teacher: str) -> "PreparedData":
        """With this one as the only teacher."""
        return replace(self, sides={"": self.sides[teacher]} if teacher in self.sides else {})

    def teacher_of(self, number: int) -> str:
        return self.taught[bisect.bisect_right(self.taught, number, key=lambda each: each[0]) - 1][1]

    def frames(self, number: int | None, answered: Sequence[Prompt] = ()) -> list[Example | None]:
        """A sequence's examples as its teacher reads them, or the prompts that the student has `answered` instead."""
        return [each.frame for each in answered] or ([] if number is None else self.sequences.frames(number))

    def share_of(self, teacher: str) -> float:
        """Of all the sequences."""
        ends = [*(start for start, _ in self.taught[1:]), len(self.sequences)]
        own = (end - start for (start, name), end in zip(self.taught, ends, strict=True) if name == teacher)
        return sum(own) / len(self.sequences)

    @property
    def has_validation(self) -> bool:
        return bool(len(self.val) or self.scored)

    @cached_property
    def sequences(self) -> Chain:
        """By their numbers: the training ids, with the validation sequences after those."""
        return Chain([self.train.by_id, self.val])

    def summary(self) -> str:
        """Shapes, counts of rows and tokens, and what was truncated or dropped."""
        return "\n".join(self.report)

    def example(self) -> str:
        """The first example of the first training sample, with its loss tokens between ⟦ and ⟧."""
        sample = self.train[0]
        counted = np.concatenate([[False], sample["loss_mask"] > 0])
        ids = np.where(counted, np.concatenate([[0], sample["labels"]]), np.append(sample["tokens"], 0))
        length = int(np.flatnonzero(counted).max(initial=0)) + 1
        restarts = np.flatnonzero(sample["position_ids"] == 0)
        length = min((int(restart) for restart in restarts if counted[:restart].any()), default=length)
        prompt = self.sequences.prompts(self.train.sample_id(0))[0]
        length = len(prompt.tokens) if prompt.alone else length
        tokenizer = load_tokenizer(self.tokenizer_dir) if self.tokenizer_dir else None
        parts = []
        for counts, group in itertools.groupby(range(length), key=lambda at: counted[at]):
            run = ids[list(group)].tolist()
            text = tokenizer.decode(run, clean_up_tokenization_spaces=False) if tokenizer else " ".join(map(str, run))
            if len(text) > _SHOWN:
                text = f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
            parts.append(f"⟦{text}⟧" if counts else text)
        if prompt.alone:
            parts.append("⟦the student's answer⟧")
        return visible(("" if tokenizer else " ").join(parts))
