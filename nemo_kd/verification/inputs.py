"""Tiny random models and rows."""

import copy
import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from nemo_kd.verification.cases import STOP_TOKEN, TOKENS

LabeledRow = dict[str, Any]  # `input_ids` and `labels`, of which -100 marks a token outside the loss


def write_model(
    folder: Path, settings: Mapping[str, Any], seed: int, dtype: torch.dtype = torch.float32, tokenizer: Any = None
) -> Path:
    """No gain is 1 and no bias is 0, so that a tensor that fails to load shows."""
    defaults = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    special = {"bos_token_id": None, "eos_token_id": STOP_TOKEN, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(**defaults | special | copy.deepcopy(dict(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight") and "gemma" not in config.model_type  # which adds 1
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator) + is_gain
    model.to(dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(TOKENS)}, unk_token="w1"))
    tokenizer = tokenizer or transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{STOP_TOKEN}")
    tokenizer.save_pretrained(folder)
    return folder


def teacher_ids(others: Sequence[str]) -> Iterator[dict[str, str]]:
    """The column for each row in turn. The last teacher has a single row, so that some ranks have none for it."""
    *usual, rare = ["a", *others]
    names = itertools.chain(usual, [rare], itertools.cycle(usual))
    return ({"teacher_id": name} for name in names) if others else itertools.repeat({})


def write_rows(file: Path, lengths: list[int], seed: int, others: Sequence[str] = ()) -> list[LabeledRow]:
    """The rows differ in how many loss tokens they have, so that a mean of means would show."""
    generator = random.Random(seed)
    rows = []
    for length, teacher in zip(lengths, teacher_ids(others), strict=False):
        ids = [generator.randrange(TOKENS) for _ in range(length)]
        share = generator.uniform(0.2, 1)
        labels = [token if generator.random() < share else -100 for token in ids[:-1]] + ids[-1:]
        rows.append({"input_ids": ids, "labels": labels} | teacher)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return rows


def loss_tokens(*rows: LabeledRow) -> list[int]:
    """A row's first token is never one, as nothing predicts it."""
    return [label for row in rows for label in row["labels"][1:] if label != -100]


def padded(sequences: list[list[int]], value: int) -> torch.Tensor:
    """On the right, where a causal model's earlier positions don't see it."""
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=value)
