"""A teacher's predictions cut down to a few entries, and the divergence from those."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_kd.losses.divergences import Divergence
from nemo_kd.losses.vocabulary import ABSENT, Shard


class Recorded(NamedTuple):
    """One row for each token."""

    ids: Tensor  # [tokens, k], rising: the likeliest entries, or draws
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

    def divergence(self, divergence: Divergence, log_s: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
        """Its sum over the tokens, and its gradient by this rank's logits. Overwrites `log_s`."""
        columns, here = shard.locate(self.ids)
        picked = shard.pick(log_s, self.ids)
        if not self.log_probs.size(1):  # the forward KL, of which this is an unbiased estimate
            gradient = log_s.exp_().scatter_add_(-1, columns, here.to(log_s.dtype) / -self.ids.size(1))
            return -(picked.mean(-1) + self.entropy).sum(), gradient

        others = log_s.scatter_add_(-1, columns, here * log_s.new_full((), ABSENT))
        rest = shard.logsumexp(others)
        kept = torch.cat([picked, rest], -1).clamp(min=-6e4)  # as the teacher's are, in fp16
        sums, slopes = divergence.sums_and_slopes(self.log_probs.to(kept.dtype).log_softmax(-1), kept)
        slopes = slopes - kept.exp() * slopes.sum(-1, keepdim=True)
        gradient = others.sub_(rest).exp_().mul_(slopes[:, -1:])  # the bucket's, shared by the student's mass
        return sums.sum(), gradient.scatter_add_(-1, columns, slopes[:, :-1] * here)
