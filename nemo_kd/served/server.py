"""A served teacher's top entries for a sample, and the proofs that they are what a live teacher would give."""

import random
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nemo_kd.data import Sample, load_tokenizer
from nemo_kd.data.batching.samples import Example
from nemo_kd.data.teacher.side import TEACHERS, TeacherSide, examples_in
from nemo_kd.errors import ServerError, UserError
from nemo_kd.served.client import Refusal
from nemo_kd.served.protocols import Completions, Entries

NO_ENTRY = -1
_NO_MASS = -6e4  # a log-probability that fp16 holds, as a recording needs
_LEAST_REST = 1e-7  # what is left of 1 after the top entries is not known more finely in fp32
_PROBE_LENGTH, _SIGNED_PROMPTS, _SAMPLED_TOKENS = 12, 8, 256
_SAME_MODEL = 0.1  # of a signature's spread. For SmolLM2-135M, bf16 moves it by 0.03, and instruction tuning by 0.3.
_TRIES = 3  # of a request whose rounding may have been unlucky


def is_same_model(signature: Sequence[float], other: Sequence[float]) -> bool:
    """By as much as `other` has of a signature. Servers round by their batch, so no hash would do."""
    ours, theirs = np.array(signature), np.array(other)
    return bool(np.median(np.abs(ours[: len(theirs)] - theirs)) <= _SAME_MODEL * ours.std())


class Server:
    """Making one proves all that can be known before the data is tokenized."""

    def __init__(self, protocol: Completions, k: int, vocab_size: int, tokenizer_dir: Path | None) -> None:
        self._protocol, self._tokenizer_dir, self._vocab_size = protocol, tokenizer_dir, vocab_size
        self.k, self.url, self.name = min(k, vocab_size), protocol.client.url, str(protocol.card["id"])
        protocol.read([[0, 0]], 1, is_patient=False)
        try:
            self._top(protocol.read([[0, 0]], self.k, is_patient=False), np.zeros(1, int))
        except Refusal as error:
            raise UserError(f"{error} Lower teacher.top_k, or start vLLM with --max-logprobs {self.k}.") from None
        self._prove_tokens()
        generator = random.Random(0)
        self._signed = _as_prompts(
            [int(generator.random() * vocab_size) for _ in range(_SIGNED_PROMPTS * _PROBE_LENGTH)]
        )
        self.signature = _signature(protocol.read(self._signed, 1))
        """Log-probabilities of a few fixed prompts, by which the model is known again."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    def prove_length(self, length: int) -> None:
        """Of an example's inputs."""
        try:
            self._protocol.read([[0] * (length + 1)], 1, is_patient=False)
        except ServerError as error:
            raise UserError(
                f"{error} An example may need {length + 2:,} of the server's positions. Lower data.seq_length, or "
                "raise the server's limit."
            ) from None

    def predictions(
        self, sample: Sample, side: TeacherSide | None, frames: Sequence[Example | None]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each loss token, rising ids and their values as a recording holds them. It takes one request."""
        own, labels = sample, sample["labels"][wanted := np.flatnonzero(sample["loss_mask"])]
        if side:
            own = {
                name.removeprefix(TEACHERS): each for name, each in side.columns(sample, frames, side.length).items()
            }
            wanted = own["row"][wanted]
        examples = {first: each.tokens.tolist() for first, each in examples_in(own) if each.counted.any()}
        if not examples:
            return np.empty((0, self.k), int), np.empty((0, self.k + 4), np.float32)
        entries = self._read_known(list(examples.values()))
        places = np.concatenate([first + np.arange(len(prompt) - 1) for first, prompt in examples.items()])
        rows = np.searchsorted(places, wanted)
        return self._top(entries.rows(rows), labels)

    def answer(self, prompt: list[int], limit: int, stop_tokens: Collection[int]) -> tuple[list[int], bool]:
        """The greedy answer's tokens, and whether it was cut off."""
        room = self._protocol.positions - len(prompt)
        tokens, text, truncated = self._protocol.continued(prompt, min(limit, room), stop_tokens)
        self._read_known([])
        if tokens is None:
            tokens = self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else []
            truncated |= not stop_tokens
            tokens += [] if truncated else [next(iter(stop_tokens))]
        return tokens, truncated

    def _read_known(self, prompts: list[list[int]]) -> Entries:
        """The signature's first prompt goes along, so no reply of another model is ever taken."""
        for _ in range(_TRIES):
            entries = self._protocol.read([*prompts, self._signed[0]], self.k)
            own = entries.rows(np.arange(-_PROBE_LENGTH, 0))
            if is_same_model(self.signature, _signature(own)):
                return entries
        raise ServerError(f"{self.url} now serves another model than when this job began.")

    def _top(self, entries: Entries, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where a position has one entry too many, that is the token that stands there, even in a tie."""
        top = np.lexsort([entries.ids == entries.tokens[:, None], -entries.log_probs])[:, : self.k]
        ids, log_probs = (np.take_along_axis(each, top, 1) for each in (entries.ids, entries.log_probs))
        of_labels = entries.of(labels)[:, None]  # one that is not the next token may have no entry, but has a bound
        of_labels = np.where((entries.ids == labels[:, None]).any(1, keepdims=True), of_labels, log_probs[:, -1:])
        masses = np.exp(log_probs.clip(max=1))
        if np.isnan(entries.log_probs).any() or masses.sum(1).max(initial=0) > 1.01:
            raise ServerError(f"{self.url} gives numbers that are no log-probabilities. Check its --logprobs-mode.")
        # A live teacher's softmax leaves out the rows that only pad its vocabulary.
        is_real, rest = ids < self._vocab_size, np.maximum(1 - masses.sum(1, keepdims=True), _LEAST_REST)
        total = np.log((masses * is_real).sum(1, keepdims=True) + rest)
        log_rest = np.where(is_real.sum(1, keepdims=True) < self._vocab_size, np.log(rest) - total, _NO_MASS)
        likeliest = np.take_along_axis(ids, is_real.argmax(1)[:, None], 1)
        ids, kept = np.where(is_real, ids, NO_ENTRY), np.where(is_real, log_probs - total, _NO_MASS)
        order = ids.argsort(1)
        columns = [0 * total, of_labels - total, likeliest, np.take_along_axis(kept, order, 1), log_rest]
        return np.take_along_axis(ids, order, 1), np.concatenate(columns, 1).clip(min=_NO_MASS).astype(np.float32)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_dir, for_encoding=False) if self._tokenizer_dir else None

    def _prove_tokens(self) -> None:
        """By the text of all the ids if the server can decode them, or else by a sample's and its top entries'."""
        tokenizer, size, protocol = self._tokenizer, self._vocab_size, self._protocol
        way_out = "Serve a teacher with the student's vocabulary, or have it write the answers with `nemo-kd generate`."

        def ours(ids: list[int]) -> str:
            return _comparable(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

        # This comes first, as vLLM 0.27 crashes on a prompt with the first id beyond its vocabulary.
        whole = protocol.decoded(everything := list(range(size))) if tokenizer else None
        if whole is not None and _comparable(whole) != ours(everything):
            raise UserError(f"The token ids of {self.url} are not those of {self._tokenizer_dir}. {way_out}")
        added = sorted(tokenizer.get_added_vocab().values())[:_SAMPLED_TOKENS] if tokenizer else []
        sample = {*np.linspace(0, size - 1, _SAMPLED_TOKENS, dtype=int).tolist(), *added}
        try:
            prompts = _as_prompts(sorted(token for token in sample if token < size))
            texts = protocol.read(prompts, self.k, with_text=True, is_patient=False).texts
        except Refusal as error:
            raise UserError(f"{error} It may have fewer tokens than our {size:,}. {way_out}") from None
        if not tokenizer or whole is not None:
            return
        if not texts:
            raise UserError(f"{self.url} gives no text for its ids, so they can't be checked. Give it a tokenizer.")
        for token, text in sorted(texts.items()):
            # A part of a character takes its text from the tokens before it.
            if token < size and "\ufffd" not in ours([token]) and _comparable(text) != ours([token]):
                cause = (
                    f"id {token} is {protocol.client.shown(repr(text))} there, and {tokenizer.decode([token])!r} here"
                )
                raise UserError(
                    f"The token ids of {self.url} are not those of {self._tokenizer_dir}: {cause}. {way_out}"
                )


def _signature(entries: Entries) -> list[float]:
    return list(entries.of(entries.tokens).clip(min=_NO_MASS).round(4).tolist())


def _as_prompts(ids: list[int]) -> list[list[int]]:
    """So short that any server takes them. Nothing predicts a first token, so each begins with a spare one."""
    return [[0, *ids[start : start + _PROBE_LENGTH]] for start in range(0, len(ids), _PROBE_LENGTH)]


def _comparable(text: str) -> str:
    """Decoders differ in where they put spaces."""
    return "".join(text.split())
