"""Which tokens' rows train beside a LoRA student's adapters.

A base model has never learned its chat template's tokens, and no adapter can tell apart rows that are equal. But vLLM
can't serve an adapter that holds rows, so a student that knows all the tokens of its data gets none.
"""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from nemo_kd.architecture.tensors import vocabulary_tensors
from nemo_kd.checkpoints import Model
from nemo_kd.data import PreparedData
from nemo_kd.data.chat.template import Template
from nemo_kd.data.tokenizer import load_tokenizer
from nemo_kd.errors import invalid, refuse
from nemo_kd.planning.inputs import stop_tokens
from nemo_kd.planning.plan import Plan

_SEQUENCES = 10_000  # that are searched for tokens; the template and the stop tokens name the rare ones
_UNTRAINED = 0.02  # a distance between rows, as a share of the median row's length
_CHATS = (("user", "assistant"), ("system", "user", "assistant"), ("user", "assistant", "tool", "assistant"))
_SHOWN = 30


def choose_tokens(plan: Plan, data: PreparedData) -> list[int]:
    if not plan.config.student.lora.rank:
        return []
    tokenizer, given = _tokenizer(data), plan.config.student.lora.tokens
    if given is not None:
        return _ids_of(given, tokenizer.get_vocab() if tokenizer else {}, plan.vocab_size)

    student, stops, is_on_policy = plan.student, set(stop_tokens(plan, data)), bool(plan.config.on_policy.fraction)
    # Some tokenizers list runs of spaces and line breaks among their added tokens.
    added = {index: text for text, index in (tokenizer.get_added_vocab() if tokenizer else {}).items() if text.strip()}
    own = load_tokenizer(student.tokenizer_dir, for_encoding=False) if student.tokenizer_dir else None
    # Rows that come tokenized leave the run with the student's tokenizer, though the teacher's template made them.
    teachers = load_tokenizer(plan.teacher_tokenizer, for_encoding=False) if plan.teacher_tokenizer else None
    in_template = _named(added, tokenizer) | _named(added, teachers)

    inputs, labels = (found & {*added, *stops} for found in _tokens_in_data(data, plan.vocab_size))
    labels |= set(data.stop_token_ids[:1] if is_on_policy else ())
    own_stops = set(student.stop_tokens or ([own.eos_token_id] if own else []))
    familiar = own_stops | _named(added, own) | ({own.bos_token_id, own.eos_token_id} if own else set())
    embedding, output = vocabulary_tensors(student.architecture)
    is_new = (
        (labels & stops) - own_stops
        or ((inputs | labels) & in_template) - familiar
        or _has_untrained(student, embedding, inputs)
        or _has_untrained(student, output, labels)
    )
    chosen = {*inputs, *labels, *in_template, *data.stop_token_ids}
    if is_on_policy:  # no data shows which of them the teacher will ask for
        chosen |= {*added, *stops}
    return sorted(token for token in chosen if is_new and token < plan.vocab_size)


def describe_tokens(data: PreparedData, tokens: list[int]) -> str:
    tokenizer = _tokenizer(data)
    if not tokens:
        return "LoRA trains the adapters alone. The embedding and the output layer stay frozen."
    names = ", ".join(repr(tokenizer.convert_ids_to_tokens(token) if tokenizer else token) for token in tokens[:_SHOWN])
    more = f" and {len(tokens) - _SHOWN:,} more tokens" * (len(tokens) > _SHOWN)
    return (
        f"Beside the adapters, LoRA trains the embedding and output rows of {names}{more}. "
        "vLLM can't load such an adapter, so give it hf/."
    )


def _tokenizer(data: PreparedData) -> Any:
    return load_tokenizer(data.tokenizer_dir, for_encoding=False) if data.tokenizer_dir else None


def _ids_of(tokens: Iterable[int | str], vocabulary: dict[str, int], size: int) -> list[int]:
    ids = {token: vocabulary.get(token, size) if isinstance(token, str) else token for token in tokens}
    refuse(
        invalid("student.lora.tokens", token, f"is not among the {size:,} tokens. Give a token's text or its id.")
        for token, index in ids.items()
        if not 0 <= index < size
    )
    return sorted(set(ids.values()))


def _named(added: dict[int, str], tokenizer: Any) -> set[int]:
    """Those that its chat template spells out, or puts together from a role's name."""
    template = str(tokenizer.chat_template or "") if tokenizer else ""
    for roles in _CHATS if template else ():
        with contextlib.suppress(ValueError):  # a template may refuse a role, and a tokenizer may have no default one
            chosen = Template(tokenizer.get_chat_template(), tokenizer.special_tokens_map)
            template += chosen.text([{"role": role, "content": ""} for role in roles])
    return {index for index, text in added.items() if text in template}


def _tokens_in_data(data: PreparedData, vocab_size: int) -> tuple[set[int], set[int]]:
    """Those that the student reads, and those that it must predict."""
    inputs, labels = np.zeros((2, vocab_size), bool)
    for sample in itertools.islice(data.train, _SEQUENCES):
        tokens = sample["tokens"]
        inputs[tokens[: np.flatnonzero(tokens).max(initial=0) + 1]] = True  # the padding is zeros
        labels[sample["labels"][sample["loss_mask"] > 0]] = True
    return set(np.flatnonzero(inputs).tolist()), set(np.flatnonzero(labels).tolist())


def _has_untrained(student: Model, name: str, tokens: set[int]) -> bool:
    """Whether the row of any is about zero, the mean of all rows, or the same as another."""
    if not tokens:
        return False
    weight = student.tensors[name]
    rows, parts = weight[sorted(tokens)].float(), weight.split(4096)  # in parts, so that no fp32 copy is whole
    limit = _UNTRAINED * torch.cat([part.float().norm(dim=1) for part in parts]).median()
    mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(weight)
    others = (*parts, torch.stack([mean, torch.zeros_like(mean)]))
    near = sum(int((torch.cdist(rows, part.float()) < limit).sum()) for part in others)
    return near > len(rows)  # each row is near itself
