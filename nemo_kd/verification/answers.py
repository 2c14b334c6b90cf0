"""The reference's own answers: one row at a time, with no cache, and with the noise made in Python's integers."""

import hashlib
import math
import re
from typing import Any

import torch
from torch import Tensor

from nemo_kd.config.training import OnPolicyConfig
from nemo_kd.planning.spec import RunSpec
from nemo_kd.verification.cases import STOP_TOKEN, TOKENS
from nemo_kd.verification.inputs import Row
from nemo_kd.verification.own_tokens import OwnTokens


def answered_rows(spec: RunSpec, own: OwnTokens | None, rows: list[Row], student: Any, step: int) -> list[Row]:
    """What an on-policy step trains on. Only the order of the rows is taken from the run."""
    config, order, answered = spec.config, spec.data.train, []
    tokens, stops = (len(own.student.units), own.student.stops) if own else (TOKENS, [STOP_TOKEN])
    size = config.data.global_batch_size
    for position in range((step - 1) * size, step * size):
        for index, place in enumerate(order.by_id.places(order.sample_id(position))):
            prompt = _prompt(row := rows[int(re.findall(r"\d+", place)[-1]) - 1])
            ids, longest = list(prompt), min(len(prompt) + config.on_policy.max_new_tokens, config.data.seq_length + 1)
            while len(ids) < longest and (len(ids) == len(prompt) or ids[-1] not in stops):
                with torch.no_grad():
                    logits = student(torch.tensor([ids])).logits[0, -1, :tokens].double()
                ids.append(_choose(logits, config.on_policy, f"{config.seed} {step} {position} {index} {len(ids)}"))
            answer = ids[len(prompt) :]
            made = own.answered(row, answer) if own else {"input_ids": ids, "labels": [-100] * len(prompt) + answer}
            answered.append(made | {"truncated": ids[-1] not in stops})
    return answered


def answer_metrics(rows: list[Row]) -> dict[str, float]:
    return {
        "answer_length": sum(label != -100 for row in rows for label in row["labels"]) / len(rows),
        "truncated_share": sum(row["truncated"] for row in rows) / len(rows),
    }


def _prompt(row: Row) -> list[int]:
    """The last token of each of these rows counts. A row in which all do is plain text."""
    uncounted = [index for index, label in enumerate(row["labels"]) if label == -100]
    return row["input_ids"][: uncounted[-1] + 1 if uncounted else max(len(row["labels"]) // 4, 1)]


def _choose(logits: Tensor, settings: OnPolicyConfig, key: str) -> int:
    """Of independent exponential waiting times, with the probabilities as their rates, the first to end."""
    if not settings.temperature:
        return int(logits.argmax())
    probabilities = (logits / settings.temperature).softmax(-1).tolist()
    nucleus = [t for t, own in enumerate(probabilities) if sum(p for p in probabilities if p > own) < settings.top_p]
    return min(nucleus, key=lambda token: -math.log1p(-_uniform(key, token)) / probabilities[token])


def _uniform(key: str, token: int) -> float:
    seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
    bits = (seed + token * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return min(bits, 2**64 - bits) / 2**63
