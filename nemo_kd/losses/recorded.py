"""A teacher's predictions cut down to a few entries, and the divergence from those."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.vocabulary import ABSENT


class Recorded(NamedTuple):
    """One row for each token."""

    ids: Tensor  # [tokens, k], rising: the likeliest entries, or draws. -1 stands for none, and has no mass.
    entropy: Tensor
    label_log_prob: Tensor  # at temperature 1
    likeliest: Tensor
    log_probs: Tensor  # [tokens, k + 1], the last being the rest's; for draws, [tokens, 0]

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor, k: int, temperature: float, offsets: Tensor | None) -> "Recorded":
        """From logits over the whole vocabulary. With `offsets`, uniform in [0, 1) for each token, it holds draws.

        Draws are evenly spaced along the distribution's running sum. Each entry is still drawn k·t times on average,
        with far less variance than independent draws have.
        """
        label_log_prob = logits.gather(-1, labels[:, None])[:, 0] - logits.logsumexp(-1)
        log_t = (logits / temperature).log_softmax(-1)
        t = log_t.exp()
        if offsets is None:
            ids = log_t.topk(k, sorted=False).indices.sort().values
            rest = log_t.scatter(-1, ids, ABSENT).logsumexp(-1, keepdim=True)
            log_probs = torch.cat([log_t.gather(-1, ids), rest], -1)
        else:
            running = t.cumsum(-1, dtype=torch.float64)
            points = (torch.arange(k, device=t.device) + offsets[:, None].double()) / k * running[:, -1:]
            ids, log_probs = torch.searchsorted(running, points, right=True).clamp(max=t.size(-1) - 1), t[:, :0]
        return cls(ids, -t.mul_(log_t).sum(-1), label_log_prob, logits.argmax(-1), log_probs)

    @classmethod
    def unpack(cls, ids: Tensor, values: Tensor) -> "Recorded":
        return cls(ids, values[:, 0], values[:, 1], values[:, 2].long(), values[:, 3:])

    def pack(self) -> tuple[Tensor, Tensor]:
        scores = torch.stack([self.entropy, self.label_log_prob, self.likeliest.float()], -1)
        return self.ids, torch.cat([scores, self.log_probs], -1)

    def rows(self, rows: slice) -> "Recorded":
        return Recorded(*(part[rows] for part in self))

    @property
    def holds_draws(self) -> bool:
        return not self.log_probs.size(1)

    def estimate(self, log_s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `divergence`, for the forward KL, of which draws give an unbiased estimate. The rest is every entry."""
        sums = -(log_s.mean(-1) + self.entropy)[:, None]
        return sums, torch.full_like(log_s, -1 / log_s.size(1)), torch.ones_like(sums)

    def divergence(self, divergence: Divergence, log_s: Tensor, log_rest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the student's log-probabilities of the ids [tokens, k] and of the rest [tokens, 1].

        Returns each token's divergence, its gradient by the ids' logits, and its gradient by the rest's together.
        """
        kept = torch.cat([log_s.where(self.ids >= 0, ABSENT), log_rest], -1).clamp(
            min=-6e4
        )  # as the teacher's are, in fp16
        sums, slopes = divergence.sums_and_slopes(self.log_probs.to(kept.dtype).log_softmax(-1), kept)
        gradient = slopes - kept.exp() * slopes.sum(-1, keepdim=True)
        return sums[:, None], gradient[:, :-1], gradient[:, -1:]
