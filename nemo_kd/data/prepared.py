"""The result of preparing data, and how it is shown to the user."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nemo_kd.data.holdout import Split
from nemo_kd.data.order import Chain, TrainingSamples
from nemo_kd.data.teacher.side import TeacherSide
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.files.text import visible

_SHOWN = 400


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
    """Whether any training row has counted tokens of its own."""
    prompts_alone: bool
    """Whether any training or validation row is a prompt that awaits its answer."""
    teacher_side: TeacherSide | None = None
    """If the teacher reads other tokens than the student."""
    teacher_tokenizer: str | None = None
    """Across tokenizers, the fingerprint of the teacher's."""

    @cached_property
    def sequences(self) -> Chain:
        """By their numbers: the training ids, with the validation sequences after those."""
        return Chain([self.train.by_id, self.val])

    def summary(self) -> str:
        """Shapes, counts of rows and tokens, and what was truncated or dropped."""
        return "\n".join(self.report)

    def example(self) -> str:
        """The first example of the first training sample, with its counted tokens between ⟦ and ⟧."""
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
