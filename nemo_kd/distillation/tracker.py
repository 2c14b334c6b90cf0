"""The sums of a step over the global batch, and the weights that the balancer makes of them."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_kd.losses import Objective
from nemo_kd.losses.objective import Dynamic, Matched, Terms


class Sums(NamedTuple):
    """Over counted tokens. They travel stacked, as one tensor."""

    loss: Tensor
    kd_logits: Tensor
    kd_hidden: Tensor
    lm: Tensor
    teacher_lm: Tensor
    top1_agreement: Tensor
    tokens: Tensor
    kl: Tensor  # the forward KL at temperature 1, in validation
    router: Tensor  # from every stage, and so not from the criterion
    # Only across tokenizers:
    aligned: Tensor
    bytes: Tensor
    teacher_bytes: Tensor  # of the teacher's own tokens, which `teacher_lm` is then summed over

    @classmethod
    def of(cls, **given: Tensor) -> "Sums":
        """The others are 0."""
        return cls(**dict.fromkeys(cls._fields, torch.zeros_like(given["tokens"])) | given)


def _across_tokenizers(sums: Mapping[str, float]) -> dict[str, float]:
    """Losses per token can't be compared between tokenizers, and those per byte can."""
    return {
        "bits_per_byte": sums["lm"] / math.log(2) / sums["bytes"],
        "teacher_bits_per_byte": sums["teacher_lm"] / math.log(2) / max(sums["teacher_bytes"], 1),
        "aligned_share": sums["aligned"] / sums["tokens"],
        "top1_agreement": sums["top1_agreement"] / max(sums["aligned"], 1),
        "kl": sums["kl"] / max(sums["aligned"], 1),
    }


class _Balance:
    """An objective, with the means of the last step that used it."""

    def __init__(self, objective: Objective, prefix: str) -> None:
        """`prefix` goes before each name in a checkpoint."""
        self.objective, self.means, self.measured = objective, torch.ones(len(Terms._fields)), False
        balancer = objective.balancer
        used = (balancer.uses_teacher, balancer.uses_teacher and bool(objective.pairs), balancer.uses_labels)
        self._names = [prefix + name for name in Terms._fields]
        self._computed = set(itertools.compress(self._names, used))

    def state(self) -> dict[str, float]:
        means = zip(self._names, self.means.tolist(), strict=True) if self.measured else ()
        return {name: mean for name, mean in means if name in self._computed}

    def restore(self, state: dict[str, float]) -> None:
        """If the objective has gained a term since, the next step measures them all anew."""
        self.measured = self._computed <= set(state)
        self.means = torch.tensor([state.get(name, 0.0) for name in self._names])


def _without_labels(objective: Objective) -> Objective:
    balancer = objective.balancer
    return replace(objective, balancer=Dynamic() if isinstance(balancer, Matched) else replace(balancer, alpha=1.0))


class LossTracker:
    """Shared by the chunks of a model. Only `state`, `restore` and `metrics` wait for the device."""

    def __init__(self, objective: Objective, *, has_teacher: bool, has_kl: bool, has_experts: bool) -> None:
        self.has_teacher, self.has_kl, self.has_experts = has_teacher, has_kl, has_experts
        self.sums = torch.zeros(len(Sums._fields), dtype=torch.float64)  # of the last training or validation step
        self.router: Tensor | float = 0.0  # this rank's sum, so far in this step
        self.sequences: list[tuple[Tensor, Tensor]] = []  # of each micro-batch: their numbers, and which are broken
        # The terms have other sizes on the student's own answers, so each kind of step keeps its own means.
        self._balance = self._ordinary = _Balance(objective, "")
        self._on_policy = _Balance(_without_labels(objective), "on_policy.")

    def begin_step(self, *, on_policy: bool) -> None:
        """An on-policy step has no language-model loss, as its labels are the student's own."""
        self._balance = self._on_policy if on_policy else self._ordinary

    @property
    def objective(self) -> Objective:
        return self._balance.objective

    @property
    def needs_priming(self) -> bool:
        return not self._balance.measured and self.objective.balancer.needs_means(bool(self.objective.pairs))

    def weights(self) -> Terms:
        self._balance.means = self._balance.means.cuda()
        return self.objective.balancer.weights(self._balance.means)

    def add_up(self, micro_batches: Iterable[Tensor]) -> None:
        """Leave the sums of all ranks' micro-batches in `sums`, on every rank."""
        sums = torch.zeros(len(Sums._fields), dtype=torch.float64, device=torch.cuda.current_device())
        if parallel_state.get_tensor_model_parallel_rank() == 0:  # the others hold copies
            for each in micro_batches:
                sums += each
        sums[Sums._fields.index("router")] = self.router
        torch.distributed.all_reduce(sums)
        self.sums, self.router = sums, 0.0

    def learn(self) -> None:
        """Take the last step's means for the next step's ratios, unless it counted no token."""
        sums, balance = Sums(*self.sums), self._balance
        means = torch.stack([sums.kd_logits, sums.kd_hidden, sums.lm]) / sums.tokens
        balance.means, balance.measured = means.float().where(sums.tokens > 0, balance.means.cuda()), True

    def state(self) -> dict[str, float]:
        return self._ordinary.state() | self._on_policy.state()

    def restore(self, state: dict[str, float]) -> None:
        self._ordinary.restore(state)
        self._on_policy.restore(state)

    def metrics(self, sums: Tensor, *, validation: bool) -> dict[str, float]:
        """The mean of each term that was computed."""
        if validation:
            names = ["kl", "lm"] if self.has_kl else ["lm"]
            names += ["teacher_lm", "kd_logits", "top1_agreement"] if self.has_teacher else []
            names += ["kd_hidden"] if self.objective.pairs else []
        else:
            names = ["loss", *(["kd_logits", "kd_hidden"] if self.objective.balancer.uses_teacher else [])]
            names += ["lm"] if self.objective.balancer.uses_labels else []
            names += ["router"] if self.has_experts else []
        values = dict(zip(Sums._fields, sums.tolist(), strict=True))
        means = {name: values[name] / max(values["tokens"], 1) for name in names}
        if values["bytes"]:
            means.pop("teacher_lm", None)
            across = _across_tokenizers(values)
            means |= across if validation else {"aligned_share": across["aligned_share"]}
        means |= {"tokens": int(values["tokens"])} if validation else {}
        return {f"val_{name}" if validation else name: mean for name, mean in means.items()}
