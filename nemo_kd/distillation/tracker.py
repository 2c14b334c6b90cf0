"""The sums of a step over the global batch, and the weights that the balancer makes of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_kd.losses import Objective
from nemo_kd.losses.balancers import Terms


class Sums(NamedTuple):
    """Over counted tokens. They travel stacked, as one tensor."""

    loss: Tensor
    kd_logits: Tensor
    kd_hidden: Tensor
    lm: Tensor
    teacher_lm: Tensor
    top1_agreement: Tensor
    tokens: Tensor
    router: Tensor  # from every stage, and so not from the criterion


class LossTracker:
    """Shared by the chunks of a model. Only `state`, `restore` and `metrics` wait for the device."""

    def __init__(self, objective: Objective, *, has_teacher: bool, has_experts: bool) -> None:
        self.objective, self.has_teacher, self.has_experts = objective, has_teacher, has_experts
        self.sums = torch.zeros(len(Sums._fields), dtype=torch.float64)  # of the last training or validation step
        self._means = torch.ones(len(Terms._fields))
        self._measured = False
        self.router: Tensor | float = 0.0  # this rank's sum, so far in this step
        self.sequences: list[tuple[Tensor, Tensor]] = []  # of each micro-batch: their numbers, and which are broken

    @property
    def needs_priming(self) -> bool:
        return not self._measured and self.objective.balancer.needs_means(bool(self.objective.pairs))

    def weights(self) -> Terms:
        self._means = self._means.cuda()
        return self.objective.balancer.weights(self._means)

    def learn(self) -> None:
        """Take the last step's means for the next step's ratios, unless it counted no token."""
        sums = Sums(*self.sums)
        means = torch.stack([sums.kd_logits, sums.kd_hidden, sums.lm]) / sums.tokens
        self._means = means.float().where(sums.tokens > 0, self._means.cuda())
        self._measured = True

    def _computed(self) -> list[str]:
        balancer = self.objective.balancer
        used = (balancer.uses_teacher, balancer.uses_teacher and bool(self.objective.pairs), balancer.uses_labels)
        return [name for name, is_used in zip(Terms._fields, used, strict=True) if is_used]

    def state(self) -> dict[str, float]:
        means = dict(zip(Terms._fields, self._means.tolist(), strict=True))
        return {name: means[name] for name in self._computed()} if self._measured else {}

    def restore(self, state: dict[str, float]) -> None:
        """If the objective has gained a term since, the next step measures them all anew."""
        self._measured = set(self._computed()) <= set(state)
        self._means = torch.tensor([state.get(name, 0.0) for name in Terms._fields])

    def metrics(self, sums: Tensor, *, validation: bool) -> dict[str, float]:
        """The mean of each term that was computed."""
        if validation:
            names = ["lm", *(["teacher_lm", "kd_logits", "top1_agreement"] if self.has_teacher else [])]
            names += ["kd_hidden"] if self.objective.pairs else []
        else:
            names = ["loss", *(["kd_logits", "kd_hidden"] if self.objective.balancer.uses_teacher else [])]
            names += ["lm"] if self.objective.balancer.uses_labels else []
            names += ["router"] if self.has_experts else []
        values = dict(zip(Sums._fields, sums.tolist(), strict=True))
        return {f"val_{name}" if validation else name: values[name] / max(values["tokens"], 1) for name in names}
