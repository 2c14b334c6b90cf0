"""The reference for a teacher that reads its own sequence: token by token, in bytes, with a matrix for the classes."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from nemo_kd.config.objective import LossConfig
from nemo_kd.verification import formulas
from nemo_kd.verification.cases import SYSTEM_PROMPT, Text
from nemo_kd.verification.inputs import LabeledRow, loss_tokens, teacher_ids
from nemo_kd.verification.texts import END_OF_TEXT, END_OF_TURN, make_tokenizer

Unit = bytes | str  # what a token stands for: its bytes, or the name of a special token
_END, _PAIRED = "the end", "<turn>"


class _Speller:
    def __init__(self, kind: str, is_student: bool) -> None:
        self.kind, self.tokenizer = kind, make_tokenizer(kind)
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        self.start = [self.ids["<s>"]] if kind == "pieces" else []
        self.stops = [self.ids[END_OF_TURN[kind]], self.ids[END_OF_TEXT]]
        self.units = [self._unit(name, is_student) for name in sorted(self.ids, key=self.ids.__getitem__)]

    def _unit(self, name: str, is_student: bool) -> Unit:
        if self.ids[name] in self.stops:
            return _END
        if name in self.tokenizer.get_added_vocab():
            return name.encode() if is_student and name != _PAIRED else name
        if self.kind == "pieces":
            return bytes.fromhex(name[3:5]) if name.startswith("<0x") else name.replace("▁", " ").encode()
        others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
        return bytes(ord(each) if ord(each) < 256 else others[ord(each) - 256] for each in name)

    def encode(self, text: bytes) -> list[int]:
        ids: list[int] = []
        characters = text.decode(errors="surrogateescape")
        for is_broken, run in itertools.groupby(characters, lambda each: "\udc80" <= each <= "\udcff"):
            if is_broken:
                ids += [self.units.index(each.encode(errors="surrogateescape")) for each in run]
            else:  # after a special token, SentencePiece adds no space
                ids += self.tokenizer.encode(_PAIRED + "".join(run), add_special_tokens=False)[1:]
        return ids

    def sizes(self, ids: Sequence[int]) -> list[int]:
        return [len(unit) if isinstance(unit := self.units[index], bytes) else 1 for index in ids]

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        return list(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


class OwnTokens:
    """Its rows have the `teacher`'s row beside the student's."""

    def __init__(self, text: Text, others: Sequence[str] = ()) -> None:
        """The `others` are further teachers, which read what the student does."""
        self._others = {name: OwnTokens(replace(text, teacher=text.student, private=False)) for name in others}
        self._text, self.is_across = text, text.student != text.teacher
        self.student, self.teacher = _Speller(text.student, True), _Speller(text.teacher, False)

    def write_rows(self, file: Path, examples: Sequence[tuple[str, str, str]]) -> list[LabeledRow]:
        lines, rows = [], []
        for example, teacher in zip(examples, teacher_ids(list(self._others)), strict=False):
            own = self.of(teacher.get("teacher_id"))
            written, row = (own._chat if self._text.chat else own._plain)(*example)
            lines.append(json.dumps(written | teacher) + "\n")
            rows.append(row | teacher)
        file.write_text("".join(lines), encoding="utf-8")
        return rows

    def of(self, teacher: str | None) -> "OwnTokens":
        return self._others.get(teacher or "", self)

    def _private(self, context: str) -> str:
        return "\n\n".join(filter(None, [SYSTEM_PROMPT, context])) if self._text.private else ""

    def _chat(self, question: str, answer: str, context: str) -> tuple[dict[str, Any], LabeledRow]:
        asked, private = [{"role": "user", "content": question}], self._private(context)
        ours = self.student.prompt(asked)
        theirs = self.teacher.prompt([{"role": "system", "content": private}] * bool(private) + asked)
        written = {"prompt": question, "completion": answer} | ({"teacher_context": context} if private else {})
        return written, self._joined(ours, theirs, [*self.student.encode(answer.encode()), self.student.stops[0]])

    def _plain(self, first: str, second: str, context: str) -> tuple[dict[str, Any], LabeledRow]:
        """Two documents, one after the other, as a window of plain text has them."""
        private, row = self._private(context), dict[str, Any](input_ids=[], labels=[], meets=[])
        teacher = dict[str, Any](input_ids=[], labels=[])
        for document, told in ((first, private), (second, "")):
            ids = [*self.student.encode(document.encode()), self.student.stops[1]]
            prefix = self.teacher.encode(f"{told}\n\n".encode()) if told else []
            part = self._joined(self.student.start, self.teacher.start + prefix, ids, follows=bool(row["labels"]))
            row["meets"] += [at if at is None else at + len(loss_tokens(teacher)) for at in part["meets"]]
            for whole, more in ((row, part), (teacher, part["teacher"])):
                whole |= {name: whole[name] + more[name] for name in ("input_ids", "labels")}
        written = {name: row[name] for name in ("input_ids", "labels")}
        return written | ({"teacher_context": context} if private else {}), row | {"teacher": teacher}

    def answered(self, row: LabeledRow, answer: list[int]) -> LabeledRow:
        ours, theirs = (each["input_ids"][: each["labels"].count(-100)] for each in (row, row["teacher"]))
        return self._joined(ours, theirs, answer) | {"is_sampled": True}

    def _joined(self, ours: list[int], theirs: list[int], answer: list[int], follows: bool = False) -> LabeledRow:
        """After each model's own prompt. `meets` has, for each loss token, the teacher's that starts with it."""
        own = self._translated(answer) if self.is_across else answer
        starts, their_starts = (
            [0, *itertools.accumulate(side.sizes(ids))][:-1]
            for side, ids in ((self.student, answer), (self.teacher, own))
        )
        # Without a start token, a document's first token is no loss token, nor are the teacher's for the same bytes.
        # A teacher that has none predicts it from the end of the document that it `follows`.
        skipped = int(not ours)
        their_skipped = sum(at < starts[1] for at in their_starts) if skipped else int(not (theirs or follows))
        their_starts = their_starts[their_skipped:]
        return {
            "input_ids": ours + answer,
            "labels": [-100] * (len(ours) + skipped) + answer[skipped:],
            "meets": [their_starts.index(at) if at in their_starts else None for at in starts[skipped:]],
            "teacher": {
                "input_ids": theirs + own,
                "labels": [-100] * (len(theirs) + their_skipped) + own[their_skipped:],
            },
        }

    def _translated(self, answer: list[int]) -> list[int]:
        own: list[int] = []
        for is_text, run in itertools.groupby(answer, lambda index: isinstance(self.student.units[index], bytes)):
            if is_text:
                own += self.teacher.encode(b"".join(self.student.units[index] for index in run))  # type: ignore[misc]
            else:
                partners = dict(zip(self.student.stops, self.teacher.stops, strict=True))
                own += [partners.get(index, self.teacher.ids[_PAIRED]) for index in run]
        return own

    def terms(self, loss: LossConfig, ours: Tensor, theirs: Tensor, rows: list[LabeledRow]) -> dict[str, Tensor]:
        """From each model's logits at its own loss tokens."""
        teachers = [row["teacher"] for row in rows]
        labels, their_labels = torch.tensor(loss_tokens(*rows)), torch.tensor(loss_tokens(*teachers))
        before = itertools.accumulate((len(loss_tokens(row)) for row in teachers), initial=0)
        meets = torch.tensor(
            [-1 if at is None else first + at for row, first in zip(rows, before, strict=False) for at in row["meets"]]
        )
        aligned, (members, their_members) = meets >= 0, self._memberships()

        temperature = loss.temperature
        q, p = (ours / temperature).softmax(-1) @ members, (theirs[meets] / temperature).softmax(-1) @ their_members
        each = formulas.divergence(loss, temperature * q.log(), temperature * p.log()) * aligned
        if not rows[0].get("is_sampled"):
            in_class = (ours.softmax(-1) @ members * members[labels]).sum(-1)
            each = each + cross_entropy(ours, labels, reduction="none") + in_class.log() * aligned

        def bits(logits: Tensor, targets: Tensor, side: _Speller) -> Tensor:
            return cross_entropy(logits, targets, reduction="sum") / math.log(2) / sum(side.sizes(targets.tolist()))

        plain = (ours.softmax(-1) @ members).log(), (theirs[meets].softmax(-1) @ their_members).log()
        return {
            "kd_logits": each.mean(),
            "kl": formulas.divergence(LossConfig(), *plain)[aligned].mean(),
            "aligned_share": aligned.double().mean(),
            "top1_agreement": (q.argmax(-1) == p.argmax(-1))[aligned].double().mean(),
            "bits_per_byte": bits(ours, labels, self.student),
            "teacher_bits_per_byte": bits(theirs, their_labels, self.teacher),
        }

    def _memberships(self) -> tuple[Tensor, Tensor]:
        """For each side, [tokens, classes]."""
        classes = [unit for unit in dict.fromkeys(self.student.units) if unit in self.teacher.units]

        def class_of(unit: Unit, own: _Speller, other: _Speller) -> Unit:
            if unit in classes or isinstance(unit, str):
                return unit
            return class_of(other.units[other.encode(unit)[0]], other, own)

        ours, theirs = (
            torch.tensor(
                [[found == each for each in classes] for found in (class_of(u, own, other) for u in own.units)]
            )
            for own, other in ((self.student, self.teacher), (self.teacher, self.student))
        )
        return ours.double(), theirs.double()
