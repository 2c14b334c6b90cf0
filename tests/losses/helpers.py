"""Random heads, and their losses and gradients: from the fused head, and from float64 formulas."""

import random

import torch
from torch.nn.functional import cross_entropy

from nemo_kd.config.objective import LossConfig
from nemo_kd.losses import Head, fused_head
from nemo_kd.losses.divergences import divergence_class
from nemo_kd.verification import formulas

TOKENS, ROWS = 50, 64


def draw(name, seed):
    """Settings and heads. The logits range from nearly flat to hundreds apart."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    loss = LossConfig(
        name=name,
        temperature=rng.choice([1, 1, 0.7, 3]),
        scale_by_t2=rng.random() < 0.5,
        beta=rng.choice([None, 0.02, 0.9]) if hasattr(divergence_class(name), "beta") else None,
        top_k=rng.choice([None, None, 1, 7, 40, 90]),
        top_p=rng.choice([None, None, 0.3, 0.9]),
    )
    tokens, scale = rng.randint(1, 9), rng.choice([0.1, 1, 5, 40])

    def head(width):
        # Few enough bits for fp32 to hold the logits exactly, so that any error is the head's.
        hidden = torch.randint(-64, 65, (tokens, width), generator=generator) / 64
        return Head(hidden, (scale * torch.randn(ROWS, width, generator=generator) * 256).round() / 256)

    return loss, head(3), head(5), torch.randint(TOKENS, (tokens,), generator=generator), rng.choice([0, 0.3])


def fused(loss, student, teacher, labels, lm_weight, group=None, vocab_size=TOKENS):
    student = Head(*(tensor.clone().requires_grad_() for tensor in student))
    options = {"lm_weight": lm_weight, "vocab_size": vocab_size, "group": group, "chunk_tokens": 4}
    sums = fused_head(student, teacher, labels if lm_weight else None, loss=loss.build(), **options)
    sums.loss.backward()
    return sums.loss.detach().cpu(), student.hidden.grad.cpu(), student.weight.grad.cpu()


def exact(loss, student, teacher, labels, lm_weight):
    hidden, weight = (tensor.double().requires_grad_() for tensor in student)
    ours, theirs = hidden @ weight[:TOKENS].T, teacher.hidden.double() @ teacher.weight[:TOKENS].double().T
    total = formulas.divergence(loss, ours, theirs).sum() + lm_weight * cross_entropy(ours, labels, reduction="sum")
    total.backward()
    return total.detach(), hidden.grad, weight.grad


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-4 * max(theirs.abs().max().item(), 1))
