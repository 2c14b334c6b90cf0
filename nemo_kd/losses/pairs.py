"""Losses between a layer of the student and a layer of the teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from nemo_kd.errors import UserError

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cosine": lambda student, teacher: 1 - functional.cosine_similarity(student, teacher, dim=-1),
    "mse": lambda student, teacher: (student - teacher).square().mean(-1),
}


@dataclass(frozen=True)
class Pair:
    """Two layers by Megatron's names, with global indices."""

    student: str
    teacher: str
    loss: str = "cosine"

    def __post_init__(self) -> None:
        if self.loss not in DISTANCES:
            raise UserError(f"A pair's loss is {' or '.join(DISTANCES)}, not {self.loss}.")


class PairLoss(torch.nn.Module):
    """The mean over pairs of each pair's distance. Where the widths differ, the student's states are projected."""

    def __init__(self, pairs: Sequence[Pair], student_width: int, teacher_width: int, *, shared: bool, seed: int):
        super().__init__()
        self.pairs = pairs
        count = 0 if not pairs or student_width == teacher_width else 1 if shared else len(pairs)
        # Checkpoint readers know the projections by this name.
        self.kd_projections = torch.nn.ModuleList(
            torch.nn.Linear(student_width, teacher_width, bias=False, device="cpu") for _ in range(count)
        )
        generator = torch.Generator().manual_seed(seed)  # the same start on every rank and in every layout
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=student_width**-0.5, generator=generator)

    def forward(self, student_states: Sequence[Tensor], teacher_states: Sequence[Tensor]) -> Tensor:
        """Takes one [tokens, width] for each pair, and sums over the tokens."""
        sums = []
        for index, (pair, student, teacher) in enumerate(zip(self.pairs, student_states, teacher_states, strict=True)):
            if self.kd_projections:
                student = self.kd_projections[index % len(self.kd_projections)](student)
            sums.append(DISTANCES[pair.loss](student.float(), teacher.float()).sum())
        return torch.stack(sums).mean()
