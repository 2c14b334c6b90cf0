"""The reference's own answers: generated with no cache, and with the noise made in Python's integers."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_kd.config.schema import RunConfig
from nemo_kd.config.training import OnPolicyConfig
from nemo_kd.verification.cases import STOP_TOKEN, TOKENS
from nemo_kd.verification.inputs import LabeledRow, padded
from nemo_kd.verification.own_tokens import OwnTokens

NEAR_TIE = 0.2
"""Logits this close may swap places in bf16."""


@dataclass(frozen=True)
class Sampler:
    """It takes two things from the run: the order of its samples, and which way it broke near ties."""

    config: RunConfig
    own: OwnTokens | None
    samples: list[list[LabeledRow]]  # the rows at each position in that order
    sampled: set[str]  # the lines that `NoteAnswers` wrote

    @torch.no_grad()
    def answered_rows(self, student: Any, step: int) -> list[LabeledRow]:
        """What an on-policy step trains on."""
        config, own, settings = self.config, self.own, self.config.on_policy
        tokens, stops = (len(own.student.units), own.student.stops) if own else (TOKENS, [STOP_TOKEN])
        positions = range((step - 1) * config.data.global_batch_size, step * config.data.global_batch_size)
        rows = {(position, index): row for position in positions for index, row in enumerate(self.samples[position])}
        going, length = {place: _prompt(row) for place, row in rows.items()}, 0
        limit = settings.max_new_tokens * min((step + 1 - settings.start_step) / settings.ramp_steps, 1)
        while going:
            length += 1
            logits = student(padded(list(going.values()), 0)).logits[..., :tokens].double()
            for (place, ids), of_row in zip(list(going.items()), logits, strict=True):
                key = " ".join(map(str, (config.seed, step, *place, len(ids))))
                best = _winners(of_row[len(ids) - 1], settings, key)
                ids.append(next((token for token in best if f"{step} {[*ids, token]}" in self.sampled), best[0]))
                if ids[-1] in stops or length >= limit or len(ids) > config.data.seq_length:
                    plain = {"input_ids": going.pop(place), "labels": [-100] * (len(ids) - length) + ids[-length:]}
                    teacher = rows[place].get("teacher_id")
                    made = own.of(teacher).answered(rows[place], ids[-length:]) if own else plain
                    rows[place] = made | {"truncated": ids[-1] not in stops, "sample": place[0], "teacher_id": teacher}
        return list(rows.values())


def _prompt(row: LabeledRow) -> list[int]:
    """Each of these rows ends in a loss token. One that has no others is plain text."""
    masked = [index for index, label in enumerate(row["labels"]) if label == -100]
    return row["input_ids"][: masked[-1] + 1 if masked else max(len(row["labels"]) // 4, 1)]


def _winners(logits: Tensor, settings: OnPolicyConfig, key: str) -> list[int]:
    """Of independent exponential waiting times, with the probabilities as their rates, the first to end.

    Those that nearly tie with it follow.
    """
    if not settings.temperature:
        return [int(logits.argmax())]
    rates = (logits / settings.temperature).softmax(-1)
    nucleus = (((rates > rates[:, None]) * rates).sum(-1) < settings.top_p).tolist()
    kept = [(token, rate) for token, rate in enumerate(rates.tolist()) if nucleus[token]]
    times = sorted((-math.log1p(-_uniform(key, token)) / rate, token) for token, rate in kept)
    return [token for time, token in times if time <= times[0][0] * math.exp(NEAR_TIE / settings.temperature)]


def _uniform(key: str, token: int) -> float:
    seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
    bits = (seed + token * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return min(bits, 2**64 - bits) / 2**63
